// Scattering: each token goes to one row or to several, as it is or quantised. This file holds the
// arguments, and the scalar steps that both back ends share.
#pragma once

#include <cstdint>

#include "kernels/element.h"

namespace moeroute::kernels {

struct ScatterArgs {
  const char* states = nullptr;
  DType dtype = DType::kFloat32;
  int64_t states_pitch = 0;  // In bytes.
  int32_t tokens = 0;
  int32_t hidden = 0;

  int32_t groups = 0;                   // A token's scales.
  const float* given_scales = nullptr;  // Of states that are quantised already.
  bool quantizes = false;
  float least_magnitude = 0;
  bool power_of_two = false;

  const int32_t* row_of_route = nullptr;  // Without it a token's row is its own number.
  int32_t topk = 1;
  int32_t row_count = 0;
  char* rows = nullptr;
  int32_t row_bytes = 0;
  float* scales = nullptr;
  int64_t scales_row_stride = 0;
  int64_t scales_group_stride = 0;

  // Rows from here to `scale_rows` get zeros, unless they have an expert. Those from `row_count` on
  // have only scales.
  int32_t first_padding = 0;
  int32_t scale_rows = 0;
  const int32_t* expert_of_row = nullptr;

  // The kernel before it is of the same call, so has waited for whatever wrote the states.
  bool states_are_ready = false;
};

inline constexpr float kLargestFloat8 = 448;
inline constexpr uint8_t kFloat8Nan = 0x7F;

// Where a slot of a token goes, or -1. A client may have changed the table since it was made.
MOEROUTE_SHARED int32_t RowOf(const ScatterArgs& args, int32_t token, int32_t slot) {
  if (args.row_of_route == nullptr) return token;
  const volatile int32_t* const table = args.row_of_route;
  const int32_t row = table[token * args.topk + slot];
  return static_cast<uint32_t>(row) < static_cast<uint32_t>(args.row_count) ? row : -1;
}

MOEROUTE_SHARED float& ScaleAt(const ScatterArgs& args, int32_t row, int32_t group) {
  return args.scales[row * args.scales_row_stride + group * args.scales_group_stride];
}

MOEROUTE_SHARED char* RowAt(const ScatterArgs& args, int32_t row) {
  return args.rows + int64_t{row} * args.row_bytes;
}

MOEROUTE_SHARED Floats StatesOf(const ScatterArgs& args, int32_t token) {
  return {args.states + token * args.states_pitch, args.dtype};
}

MOEROUTE_SHARED bool IsPadding(const ScatterArgs& args, int32_t row) {
  return row >= args.row_count || args.expert_of_row[row] < 0;
}

// As bits, which are in the order of the values. It is 0 for what is not finite.
MOEROUTE_SHARED uint32_t MagnitudeOf(float x) {
  return IsFinite(x) ? BitsAs<uint32_t>(x) & 0x7FFFFFFF : 0;
}

MOEROUTE_SHARED float ScaleFor(const ScatterArgs& args, uint32_t magnitude) {
  const auto largest = BitsAs<float>(magnitude);
  const float scale =
      (largest > args.least_magnitude ? largest : args.least_magnitude) / kLargestFloat8;
  if (!args.power_of_two) return scale;
  return BitsAs<float>((BitsAs<uint32_t>(scale > 1e-10F ? scale : 1e-10F) + 0x7FFFFF) & 0x7F800000);
}

// x / scale as the nearest E4M3 value, ties to even.
MOEROUTE_SHARED uint8_t ToFloat8(float x, float scale) {
  const auto bits = BitsAs<uint32_t>(x / scale);
  const uint32_t magnitude = bits & 0x7FFFFFFF;
  // Below 2^-6 the step is 2^-9, which is float32's at 2^14.
  const uint32_t small = BitsAs<uint32_t>(BitsAs<float>(magnitude) + 0x1p14F) & 0xFF;
  const uint32_t normal = ((magnitude + 0x7FFFF + (magnitude >> 20 & 1)) >> 20) - (120 << 3);
  const uint32_t code = magnitude < 0x3C800000 ? small : normal < 0x7E ? normal : 0x7E;
  return IsFinite(x) ? static_cast<uint8_t>(code | (bits >> 24 & 0x80)) : kFloat8Nan;
}

}  // namespace moeroute::kernels
