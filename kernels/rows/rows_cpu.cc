// Plain loops over a row at a time, which the compiler turns into vector instructions.
#include "kernels/rows/rows_cpu.h"

#include <algorithm>
#include <span>
#include <vector>

namespace moeroute::kernels {
namespace {

void Widen(const void* data, DType dtype, int64_t first, std::span<float> to) {
  if (dtype == DType::kFloat32) {
    std::copy_n(static_cast<const float*>(data) + first, to.size(), to.begin());
    return;
  }
  const std::span from(static_cast<const uint16_t*>(data) + first, to.size());
  if (dtype == DType::kFloat16) {
    std::ranges::transform(from, to.begin(), [](uint16_t bits) { return WidenFloat16(bits); });
  } else {
    std::ranges::transform(from, to.begin(), [](uint16_t bits) { return WidenBfloat16(bits); });
  }
}

void Narrow(std::span<const float> from, void* data, DType dtype, int64_t first) {
  if (dtype == DType::kFloat32) {
    std::ranges::transform(from, static_cast<float*>(data) + first, WithPlainNan);
  } else if (dtype == DType::kFloat16) {
    std::ranges::transform(from, static_cast<_Float16*>(data) + first,
                           [](float x) { return static_cast<_Float16>(WithPlainNan(x)); });
  } else {
    std::ranges::transform(from, static_cast<uint16_t*>(data) + first, [](float x) {
      return BitsAs<uint32_t>(RoundToBfloat16(WithPlainNan(x))) >> 16;
    });
  }
}

// Returns the scale.
float QuantizeGroup(const ScatterArgs& args, std::span<const float> group, uint8_t* codes) {
  uint32_t largest = 0;
  for (const float x : group) largest = std::max(largest, MagnitudeOf(x));
  const float scale = ScaleFor(args, largest);
  std::ranges::transform(group, codes, [scale](float x) { return ToFloat8(x, scale); });
  return scale;
}

}  // namespace

void ScatterOnCpu(const ScatterArgs& args) {
  std::vector<float> wide(args.hidden);
  std::vector<uint8_t> codes(args.hidden);
  std::vector<float> scales(args.groups);
  for (int32_t token = 0; token < args.tokens; ++token) {
    const void* from = StatesOf(args, token).data;
    if (args.quantizes) {
      Widen(from, args.dtype, 0, wide);
      const size_t size = args.hidden / args.groups;
      for (size_t group = 0; group < scales.size(); ++group)
        scales[group] = QuantizeGroup(args, {&wide[group * size], size}, &codes[group * size]);
      from = codes.data();
    } else if (args.groups > 0) {
      std::copy_n(args.given_scales + int64_t{token} * args.groups, args.groups, scales.begin());
    }
    for (int32_t slot = 0; slot < args.topk; ++slot) {
      const int32_t row = RowOf(args, token, slot);
      if (row < 0) continue;
      std::memcpy(RowAt(args, row), from, args.row_bytes);
      for (int32_t group = 0; group < args.groups; ++group)
        ScaleAt(args, row, group) = scales[group];
    }
  }
  for (int32_t row = args.first_padding; row < args.scale_rows; ++row) {
    if (!IsPadding(args, row)) continue;
    if (row < args.row_count) std::memset(RowAt(args, row), 0, args.row_bytes);
    for (int32_t group = 0; group < args.groups; ++group) ScaleAt(args, row, group) = 0;
  }
}

void SumOnCpu(const SumArgs& args) {
  std::vector<float> sums(args.hidden);
  std::vector<float> wide(args.hidden);
  const auto add = [&](const void* data, int64_t first, float weight) {
    Widen(data, args.dtype, first, wide);
    for (size_t i = 0; i < sums.size(); ++i) sums[i] += weight * wide[i];
  };
  for (int32_t token = 0; token < args.tokens; ++token) {
    std::ranges::fill(sums, 0);
    for (int32_t route = token * args.topk; route < (token + 1) * args.topk; ++route) {
      if (const int32_t row = RowOf(args, route); row >= 0)
        add(args.rows, row * args.rows_stride, WeightOf(args, route));
    }
    for (float& sum : sums) sum *= args.scale;
    if (args.shared != nullptr) add(args.shared, token * args.shared_stride, 1);
    Narrow(sums, args.sums, args.dtype, int64_t{token} * args.hidden);
  }
}

}  // namespace moeroute::kernels
