#pragma once

#include <initializer_list>

#include "tests/reference/values.h"
#include "tests/support/calls.h"

namespace moeroute::test {

// Seeded, valid calls of every shape, with awkward values among ordinary ones.
class Generator {
 public:
  explicit Generator(uint64_t seed) : random_(seed) {}

  // `kind` is an index into Operator.
  Operator Call(size_t kind);
  // Ids below `experts`, skewed or not, with a few that are not experts'.
  Tensor Ids(int64_t rows, int64_t columns, int64_t experts);
  // A map for least_loaded, in which no slot has two experts.
  MapExperts Placement(int64_t experts);
  // A route of a few rows under one of the rules that few models have, or a replay.
  Route UnusualRoute();
  // Asks for random stages after the selection.
  void AddStages(Route& op);

  int64_t Between(int64_t low, int64_t high);
  Random& random() { return random_; }

 private:
  template <class T>
  T OneOf(std::initializer_list<T> options) {
    return options.begin()[Between(0, std::ssize(options) - 1)];
  }
  bool Sometimes(int one_in = 2) { return Between(1, one_in) == 1; }
  int64_t DivisorOf(int64_t number, int64_t most);
  int64_t RanksFor(int64_t experts);

  DType IdType() { return OneOf({DType::kInt32, DType::kUint32, DType::kInt64}); }
  DType FloatType() { return OneOf({DType::kFloat32, DType::kFloat16, DType::kBfloat16}); }
  Tensor Logits(int64_t rows, int64_t experts, bool coarse);
  // Their products add up exactly, in any order.
  Tensor Eighths(int64_t rows, int64_t columns, DType dtype);
  // Of a size that may suit the quickest kernels.
  int64_t HiddenSize(int64_t rows);
  Tensor States(int64_t rows, int64_t hidden, DType dtype);
  Tensor Bias(int64_t experts, DType dtype);
  Tensor Padding(int64_t rows);
  Tensor LiveRows(int64_t rows);
  Tensor ExpertMap(int64_t experts);
  MapExperts Replicas(int64_t experts);
  Route Selection(bool grouped, ScoringFunc scoring);

  void Fill(GroupedTopk& op);
  template <ScoringFunc kScoring>
  void Fill(FlatTopk<kScoring>& op);
  void Fill(TopkHash& op);
  void Fill(Balanced& op);
  void Fill(MapExperts& op);
  void Fill(AppendSharedExperts& op);
  void Fill(DispatchLayout& op);
  void Fill(DispatchPlan& op);
  void Fill(AlignBlockSize& op);
  void Fill(Route& op);
  void Fill(Gate& op);
  void Fill(Rebalance& op);
  void Fill(Quantize& op);
  void Fill(Permute& op);
  void Fill(Combine& op);

  Random random_;
  int64_t rows_ = 0;  // Of the call being made.
  int64_t experts_ = 0;
  int64_t topk_ = 0;
};

}  // namespace moeroute::test
