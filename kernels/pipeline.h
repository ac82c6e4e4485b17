#pragma once

#include <optional>

#include "kernels/element.h"
#include "kernels/gate/product.h"
#include "kernels/group/group.h"
#include "kernels/select/select.h"
#include "kernels/spread/spread.h"
#include "kernels/tensor.h"

namespace moeroute {
struct Rebalance;
}

namespace moeroute::kernels {

// What a routing operator comes down to: compute the logits, choose each row's experts, spread the
// routes over replicas, then group them. A selection after a gate reads private logits, and what
// follows a selection works on a private copy of its ids.
struct Pipeline {
  int64_t PrivateLogits() const { return gate && select ? int64_t{gate->rows} * gate->experts : 0; }

  void KeepLogitsIn(float* logits) { select->logits.data = gate->logits = logits; }

  size_t CopiedIds() const {
    return select && (spread || groups.count > 0) ? size_t{1} * select->rows * select->columns : 0;
  }

  // Whether one kernel could both select and group, if the batch is small enough.
  bool MayFuse() const { return select && !IsUnusual(*select) && !spread; }

  // Points the later stages at the copy. Returns it, or null if there is no need for one.
  int32_t* GroupFrom(int32_t* id_copy) {
    if (CopiedIds() == 0) return nullptr;
    if (spread) spread->id_copy = id_copy;
    for (GroupArgs& stage : groups.stages) stage.ids = {id_copy, DType::kInt32};
    return id_copy;
  }

  // On a GPU: its kernels do nothing if the word there is 0 when they run.
  void RunOnlyIf(const int32_t* word) {
    if (gate) gate->only_if = word;
    if (select) select->only_if = word;
    if (spread) spread->only_if = word;
    for (GroupArgs& stage : groups.stages) stage.only_if = word;
  }

  std::optional<GateArgs> gate;
  std::optional<SelectArgs> select;
  std::optional<SpreadArgs> spread;
  GroupStages groups;
  const Rebalance* rebalance = nullptr;  // In place of them all, and only on the CPU.
};

inline Floats FloatsOf(const Tensor& tensor) {
  return tensor.given() ? Floats{tensor.data, tensor.dtype} : Floats{};
}

inline Integers IntegersOf(const Tensor& tensor) { return {tensor.data, tensor.dtype}; }

// For sizes that Validate() has bounded.
inline int32_t Narrow(int64_t size) { return static_cast<int32_t>(size); }

// Adds a selection with these outputs and row masks.
inline SelectArgs& AddSelect(Pipeline& pipeline, const Tensor& weights, const Tensor& ids,
                             const Tensor& is_padding, const Tensor& live_rows) {
  return pipeline.select.emplace(SelectArgs{.rows = Narrow(ids.rows()),
                                            .is_padding = is_padding.as<uint8_t>(),
                                            .live_rows = live_rows.as<int32_t>(),
                                            .weights = weights.as<float>(),
                                            .ids = IntegersOf(ids),
                                            .columns = Narrow(ids.columns())});
}

// Adds a grouping of `ids` with a bucket for each expert.
inline GroupArgs& AddGroup(Pipeline& pipeline, const Tensor& ids, const Tensor& live_rows,
                           int64_t experts) {
  return pipeline.groups.stages[pipeline.groups.count++] = {.ids = IntegersOf(ids),
                                                            .live_rows = live_rows.as<int32_t>(),
                                                            .rows = Narrow(ids.rows()),
                                                            .columns = Divisor(ids.columns()),
                                                            .routes = Narrow(ids.size()),
                                                            .experts = Narrow(experts),
                                                            .buckets = Narrow(experts)};
}

}  // namespace moeroute::kernels
