// Which selection kernel runs a shape, and how it is launched. Measured on an H100 with
// `./run bench`.
#pragma once

#include <array>
#include <bit>
#include <cstdint>

#include "kernels/select/select.h"

namespace moeroute::kernels {

struct SelectTuning {
  int per_lane = 0;  // Experts that a lane holds in registers; 0 for the general kernel.
  // Other than kNone, the kernel is compiled for just this function and for usual arguments. Each
  // choice that is left to run time costs a lone warp about 30 ns.
  ScoringFunc scoring = ScoringFunc::kNone;
  enum Ranking {
    kFlat,
    kGrouped,
    kOnLogits
  } ranking = kFlat;  // kGrouped: in five to eight groups.

  constexpr bool specialised() const { return scoring != ScoringFunc::kNone; }
  // At least so many must fit, which bounds a thread's registers.
  constexpr int warps_per_multiprocessor(int rows_a_warp) const {
    if (rows_a_warp > 1 && per_lane > 4 && scoring == ScoringFunc::kSoftmax) return 20;
    return per_lane <= 8 ? 32 : 16;
  }
};

// A call gets the first row that fits it.
inline constexpr auto kSelectTunings = [] {
  using enum ScoringFunc;
  using enum SelectTuning::Ranking;
  return std::to_array<SelectTuning>({
      {4, kSigmoid},             // Up to 128 experts: GLM-4.5-Air.
      {4, kSoftmax},             // Qwen3, Mixtral.
      {4, kSigmoid, kOnLogits},  // Llama 4.
      {4, kSoftmax, kOnLogits},  // gpt-oss.
      {4},
      {8, kSigmoid, kGrouped},  // 256: DeepSeek-V3.
      {8, kSoftmax, kGrouped},  // DeepSeek-V2.
      {8, kSigmoid},            // GLM, MiniMax.
      {8, kSqrtSoftplus},       // DeepSeek-V4-Flash.
      {8},
      {12, kSigmoid},       // 384: Kimi K2.
      {12, kSqrtSoftplus},  // DeepSeek-V4-Pro.
      {16, kSigmoid},       // 512: Nemotron.
      {16, kSoftmax},       // Qwen3-Next.
      {16},
      {28, kSigmoid},  // 896: Kimi K3.
      {32},
      {0},
  });
}();

inline constexpr int kSelectWarpsPerBlock = 4;

// A large batch is bound by its instructions, and there are fewer if a warp takes several rows.
inline constexpr int kLeastNarrowRows = 4096;
inline constexpr int kMostNarrowPicks = 8;

// How a row is dealt to the lanes of a warp. Each group of experts gets the same power of two of
// lanes, and each lane a run of consecutive experts, so lanes are in the order of expert ids.
struct RowLayout {
  int32_t tuning = 0;  // Index into kSelectTunings.
  int32_t group_size = 0;
  int32_t log2_lanes_per_group = 0;
  bool logits_aligned = false;  // For loads of four elements.
  bool bias_aligned = false;
  bool ragged = false;  // Some lane holds fewer experts than it could.
};

// Calls fix(field, value) for all that a tuning's kernel takes for granted.
template <class Args, class Layout, class Fix>
MOEROUTE_SHARED void ForAssumptions(SelectTuning tuning, Args& args, Layout& layout, Fix fix) {
  if (!tuning.specialised()) return;
  fix(args.scoring, tuning.scoring);
  const bool grouped = tuning.ranking == SelectTuning::kGrouped;
  fix(args.grouped, grouped);
  fix(args.on_logits, tuning.ranking == SelectTuning::kOnLogits);
  fix(args.masks_non_finite, false);
  fix(args.only_if, nullptr);
  fix(args.row_states, nullptr);
  fix(args.rounding, DType::kFloat32);
  fix(args.bias.dtype, DType::kFloat32);
  fix(layout.log2_lanes_per_group, grouped ? 2 : 5);
  fix(layout.logits_aligned, true);
  fix(layout.bias_aligned, true);
}

inline RowLayout ChooseRowLayout(const SelectArgs& args, bool may_specialise = true) {
  const int group_size = args.experts / args.groups;
  const auto aligned = [&](const Floats& array) {
    return group_size % 4 == 0 &&
           reinterpret_cast<uintptr_t>(array.data) % (uintptr_t{4} * SizeOf(array.dtype)) == 0;
  };
  RowLayout layout = {
      .group_size = group_size,
      .log2_lanes_per_group = static_cast<int32_t>(std::bit_width(32U / args.groups)) - 1,
      .logits_aligned = aligned(args.logits) && args.logits_stride % 4 == 0,
      .bias_aligned = aligned(args.bias)};
  for (; kSelectTunings[layout.tuning].per_lane != 0; ++layout.tuning) {
    const SelectTuning& tuning = kSelectTunings[layout.tuning];
    bool fits = args.mode == SelectMode::kRanked && (args.topk <= 32 || !tuning.specialised()) &&
                tuning.per_lane << layout.log2_lanes_per_group >= group_size;
    ForAssumptions(tuning, args, layout,
                   [&](auto field, auto value) { fits &= may_specialise && field == value; });
    layout.ragged = tuning.per_lane * 32 != args.experts;
    if (fits) break;
  }
  return layout;
}

}  // namespace moeroute::kernels
