// The gate's matrix product: its arguments, and the last step, which both back ends share.
#pragma once

#include <cstdint>

#include "kernels/element.h"

namespace moeroute::kernels {

struct GateArgs {
  int32_t rows = 0;
  int32_t experts = 0;
  int32_t hidden = 0;
  Floats states;
  int64_t states_stride = 0;
  Floats weight;
  Floats bias;
  float* logits = nullptr;
  const int32_t* only_if = nullptr;  // As in SelectArgs.
};

// Adds the bias. A tile may reach past the last row or expert.
MOEROUTE_SHARED void WriteLogit(const GateArgs& args, int32_t row, int32_t expert, float sum) {
  if (row >= args.rows || expert >= args.experts) return;
  if (args.bias.data != nullptr) sum += args.bias[expert];
  // Which NaN comes out of a sum depends on the order of its operands.
  args.logits[row * args.experts + expert] = WithPlainNan(sum);
}

}  // namespace moeroute::kernels
