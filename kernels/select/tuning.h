// Which selection kernel runs a shape, and how it is launched. Measured on an H100 with
// `./run bench`.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>

#include "kernels/select/select.h"

namespace moeroute::kernels {

struct SelectTuning {
  int per_lane;  // Experts that a lane holds in registers; 0 for the general kernel.
  int warps_per_multiprocessor;  // With more rows than that, each warp takes several.
};

// A shape gets the first row that holds it.
inline constexpr std::array<SelectTuning, 7> kSelectTunings = {{
    {4, 32},   // Up to 128 experts: Mixtral, gpt-oss, Llama 4, Qwen3.
    {8, 32},   // 256: DeepSeek, GLM, MiniMax.
    {12, 24},  // 384: Kimi K2, DeepSeek-V4-Pro.
    {16, 24},  // 512: Qwen3-Next, Nemotron.
    {24, 16},  // 768.
    {32, 16},  // 1,024: Kimi K3.
    {0, 32},
}};

inline constexpr int kSelectWarpsPerBlock = 4;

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

inline RowLayout ChooseRowLayout(const SelectArgs& args) {
  RowLayout layout = {.tuning = kSelectTunings.size() - 1};
  if (args.source != Source::kRanked) return layout;
  layout.group_size = args.experts / args.groups;
  layout.log2_lanes_per_group = std::bit_width(32U / args.groups) - 1;
  const int needed = CeilDiv(layout.group_size, 1 << layout.log2_lanes_per_group);
  const auto* tuning = std::ranges::find_if(kSelectTunings, [needed](const SelectTuning& row) {
    return row.per_lane >= needed || row.per_lane == 0;
  });
  if (args.topk <= 32) layout.tuning = static_cast<int32_t>(tuning - kSelectTunings.begin());
  const auto aligned = [&](const Floats& array) {
    return layout.group_size % 4 == 0 &&
           reinterpret_cast<uintptr_t>(array.data) % (uintptr_t{4} * SizeOf(array.dtype)) == 0;
  };
  layout.logits_aligned = aligned(args.logits) && args.logits_stride % 4 == 0;
  layout.bias_aligned = aligned(args.bias);
  layout.ragged = tuning->per_lane * 32 != args.experts;
  return layout;
}

}  // namespace moeroute::kernels
