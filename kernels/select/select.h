// Selection: each row's experts and weights. This file holds the arguments, and the scalar steps
// that both back ends share.
#pragma once

#include <cstdint>

#include "kernels/options.h"
#include "kernels/partition.h"

namespace moeroute::kernels {

// Where a row's experts come from.
enum class SelectMode : int32_t {
  kRanked,  // The best keys.
  kHashed,  // A table row, by token id.

  kBalanced,  // A fixed cycle.
  kGiven,     // An earlier selection.
};

struct SelectArgs {
  SelectMode mode = SelectMode::kRanked;
  int32_t rows = 0;
  int32_t experts = 0;
  int32_t topk = 0;

  Floats logits;
  int64_t logits_stride = 0;
  Floats bias;
  const uint8_t* is_padding = nullptr;
  const int32_t* live_rows = nullptr;
  const int32_t* only_if = nullptr;  // CUDA: if given, nothing is done unless it is not 0.
  const volatile RowState* row_states = nullptr;  // Optional.
  // Optional: the experts of the rows whose state says so, or without states of all rows.
  Integers replay_ids;

  ScoringFunc scoring = ScoringFunc::kSigmoid;
  DType rounding = DType::kFloat32;  // Of scores, biases, keys and group scores.
  float scale = 1;
  int32_t groups = 1;
  int32_t groups_kept = 1;
  bool grouped = false;  // grouped_topk's rules, even with one group.
  bool top2_sum = false;
  bool on_logits = false;
  bool renormalize = false;
  float empty_sum = 0;  // What the sum of a row's raw weights starts from.
  float least_sum = -__builtin_huge_valf();

  // As vLLM's kernels do. The second is for a flat ranking of at most 1,024 experts: a logit that
  // is not finite has key -inf and score 0, and a row of only those is renormalised to equal
  // weights.
  bool zeroes_padding = false;
  bool masks_non_finite = false;

  float* weights = nullptr;  // Optional.
  Integers ids;
  int32_t* token_expert_indices = nullptr;
  int32_t columns = 0;  // topk, and then the shared experts.

  // Shared experts. If each rank has its own, it takes a slot after that rank's ids.
  bool shared_per_rank = false;
  Partition ranks;
  int32_t first_shared_id = 0;
  float shared_weight = 1;

  // Logical to physical experts.
  Integers replica_map;
  Integers replica_count;
  int32_t max_replicas = 0;
  int32_t physical_experts = 0;

  // kHashed: row token_ids[t] of `table`. kGiven: row t of that, and of `given_weights`.
  Integers table;
  Integers token_ids;
  int32_t table_rows = 0;
  const float* given_weights = nullptr;

  // kBalanced: the first `pool_per_rank` experts of each rank in turn or, if that is 0, `shuffle`,
  // which the engine supplies.
  const int32_t* shuffle = nullptr;
  int32_t pool_per_rank = 0;
  int32_t rank_count = 0;
  int32_t source_rank = 0;

  // The unusual rules.
  Floats expert_scale;
  int32_t runs = 1;  // Equal runs of experts, each of which gives as many picks.
  int32_t shared_logits = 0;
  bool sparse_mixer = false;
  float mixer_band = 0;
  float logit_scale = 1;
  float logit_softcap = 0;
};

MOEROUTE_SHARED bool ReadsLogits(const SelectArgs& args) {
  return args.mode < SelectMode::kBalanced;
}

MOEROUTE_SHARED bool AdjustsLogits(const SelectArgs& args) {
  return args.logit_scale != 1 || args.logit_softcap != 0;
}

// Both back ends round each of these steps alike, which their libraries' tanh would not.
MOEROUTE_SHARED float AdjustedLogit(const SelectArgs& args, float logit) {
  const float scaled = logit * args.logit_scale;
  if (args.logit_softcap == 0 || scaled != scaled) return scaled;
  // tanh(x) is e / (e + 2), where e = exp(2x) - 1. That is found for a 64th of it, and doubled up.
  const double small = Clamp(static_cast<double>(scaled) / args.logit_softcap, -20.0, 20.0) / 32;
  double e = 0;
  for (int term = 14; term > 0; --term) e = small / term * (1 + e);
  for (int doubling = 0; doubling < 6; ++doubling) e *= e + 2;
  return static_cast<float>(args.logit_softcap * (e / (e + 2)));
}

// Then a GPU has a kernel of its own for it, which is never fused with a grouping.
inline bool IsUnusual(const SelectArgs& args) {
  return ReadsLogits(args) &&
         ((args.replay_ids.data != nullptr && args.row_states == nullptr) ||
          (args.on_logits && args.bias.data != nullptr) || args.expert_scale.data != nullptr ||
          args.runs > 1 || args.shared_logits > 0 || args.sparse_mixer || AdjustsLogits(args));
}

// Keys are floats mapped to integers of the same order, with -0 as +0 and NaN as -inf.
inline constexpr int32_t kKeyOfMinusInfinity = -0x7F800000;
inline constexpr int32_t kExcluded = INT32_MIN;  // Below every key: not a candidate.

MOEROUTE_SHARED int32_t KeyOf(float x) {
  const auto bits = BitsAs<int32_t>(__builtin_fmaxf(x, -__builtin_huge_valf()));
  return bits < 0 ? INT32_MIN - bits : bits;
}

MOEROUTE_SHARED float ValueOf(int32_t key) {
  return BitsAs<float>(key < 0 ? INT32_MIN - key : key);
}

MOEROUTE_SHARED int32_t GroupKey(const SelectArgs& args, int32_t best, int32_t second) {
  return args.top2_sum ? KeyOf(RoundTo(args.rounding, ValueOf(best) + ValueOf(second))) : best;
}

// Softmax adds its terms, which lie in [0, 1], as 38-bit fixed-point numbers in two words. Integer
// sums do not depend on their order, so every vector width gives the same total.
inline constexpr float kCoarseGrid = 16.0F;     // Adding it rounds to a multiple of 2^-19.
inline constexpr float kFineGrid = 0x1.8p-15F;  // Adding it rounds to a multiple of 2^-38.

// `coarse` and `fine` are the wrapped sums of the bits of `terms` values rounded to those grids.
MOEROUTE_SHARED float SoftmaxSum(uint32_t coarse, uint32_t fine, uint32_t terms) {
  coarse -= terms * BitsAs<uint32_t>(kCoarseGrid);
  fine -= terms * BitsAs<uint32_t>(kFineGrid);
  return static_cast<float>(coarse) * 0x1p-19F +
         static_cast<float>(static_cast<int32_t>(fine)) * 0x1p-38F;
}

// Renormalises and scales one raw weight.
MOEROUTE_SHARED float FinalWeight(const SelectArgs& args, float raw, float sum) {
  sum = sum < args.least_sum ? args.least_sum : sum;
  const bool divides = args.renormalize && (args.grouped || sum != 0);
  if (!divides) return raw * args.scale;
  const float factor = args.scale / sum;
  if (MOEROUTE_MOSTLY(IsFinite(factor))) return raw * factor;
  return WithPlainNan(raw / sum * args.scale);
}

MOEROUTE_SHARED float UniformWeight(const SelectArgs& args) {
  return 1.0F / static_cast<float>(args.topk);
}

MOEROUTE_SHARED int32_t BalancedExpert(const SelectArgs& args, int32_t route) {
  const int32_t pool = args.pool_per_rank;
  if (pool != 0)
    return args.ranks.FirstOf((route / pool + args.source_rank) % args.rank_count) + route % pool;
  return (args.shuffle[route % args.experts] + args.ranks.FirstOf(args.source_rank)) % args.experts;
}

// The id that later stages know a logical expert by, or -1.
MOEROUTE_SHARED int32_t PlacedExpert(const SelectArgs& args, int32_t row, int32_t id) {
  if (MOEROUTE_RARELY(args.max_replicas != 0) && id >= 0) {
    const int64_t count = args.replica_count[id];
    if (count > args.max_replicas) return -1;
    const uint32_t hash = static_cast<uint32_t>(row) * 2654435769U;
    const uint32_t replica = count > 1 ? hash % static_cast<uint32_t>(count) : 0;
    id = args.replica_map.Below(args.physical_experts, id * args.max_replicas + replica);
  }
  if (MOEROUTE_RARELY(args.shared_per_rank) && id >= 0) id += args.ranks.PartOf(id);
  return id;
}

// Writes one row's outputs, slot by slot.
class RowWriter {
 public:
  // `id_copy`, if not null, is a matrix that receives the ids as well.
  MOEROUTE_SHARED RowWriter(const SelectArgs& args, int32_t row, bool live, int32_t* id_copy)
      : args_(args),
        id_copy_(id_copy),
        row_(row),
        state_(args.row_states != nullptr ? args.row_states[row] : RowState::kReplayed),
        live_(live && state_ < RowState::kDead),
        padding_(args.is_padding != nullptr ? args.is_padding[row] : 0) {}

  MOEROUTE_SHARED int32_t row() const { return row_; }
  MOEROUTE_SHARED bool live() const { return live_; }
  MOEROUTE_SHARED bool masked() const { return !live_ || padding_ != 0; }
  MOEROUTE_SHARED bool replayed() const {
    return state_ == RowState::kReplayed && args_.replay_ids.data != nullptr;
  }
  MOEROUTE_SHARED bool ranked() const { return args_.mode == SelectMode::kRanked && !replayed(); }

  // The pick of a row that is replayed or hashed, or -1.
  MOEROUTE_SHARED int32_t ListedExpert(int32_t slot) const {
    if (masked()) return -1;
    if (replayed()) return args_.replay_ids.NarrowBelow(args_.experts, row_ * args_.topk + slot);
    const int64_t token = args_.token_ids.Below(args_.table_rows, row_);
    return token < 0 ? -1 : args_.table.Below(args_.experts, token * args_.topk + slot);
  }

  MOEROUTE_SHARED void Routed(int32_t slot, int32_t id, float weight) const {
    Write(slot, masked() ? -1 : PlacedExpert(args_, row_, id),
          args_.zeroes_padding && masked() ? 0.0F : weight);
    if (args_.token_expert_indices != nullptr) {
      args_.token_expert_indices[row_ * args_.topk + slot] = slot * args_.rows + row_;
    }
  }

  MOEROUTE_SHARED void Shared(int32_t slot, float weight) const {
    Write(slot, masked() ? -1 : args_.first_shared_id + slot - args_.topk, weight);
  }
  MOEROUTE_SHARED void Shared(int32_t slot) const {
    Shared(slot, live_ ? args_.shared_weight : 0.0F);
  }

  // A routed slot that needs no logits: of a dead row, or from kBalanced or kGiven.
  MOEROUTE_SHARED void Unscored(int32_t slot) const {
    const int32_t route = row_ * args_.topk + slot;
    if (!live_) {
      Routed(slot, -1, 0.0F);
    } else if (args_.mode == SelectMode::kBalanced) {
      Routed(slot, BalancedExpert(args_, route), UniformWeight(args_));
    } else {
      Routed(slot, args_.table.Below(args_.experts, route),
             args_.given_weights != nullptr ? args_.given_weights[route] : 0.0F);
    }
  }

 private:
  MOEROUTE_SHARED void Write(int32_t slot, int32_t id, float weight) const {
    const int32_t index = row_ * args_.columns + slot;
    args_.ids.Set(index, id);
    if (args_.weights != nullptr)
      args_.weights[index] = state_ == RowState::kLost ? PlainNan() : weight;
    if (id_copy_ != nullptr) id_copy_[index] = id;
  }

  const SelectArgs& args_;
  int32_t* id_copy_;
  int32_t row_;
  RowState state_;
  bool live_;
  uint8_t padding_;
};

}  // namespace moeroute::kernels
