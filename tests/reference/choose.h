// One row's experts, step by step as docs/operators.md has it, with the C library's exp and log.
#pragma once

#include <vector>

#include "kernels/config/router_config.h"
#include "kernels/tensor.h"

namespace moeroute::test {

struct Rules {
  RouterConfig config;
  bool grouped = false;
  DType rounding = DType::kFloat32;
  Tensor expert_scale;
};

struct Choice {
  std::vector<int64_t> ids;
  std::vector<float> weights;  // Those of any shared logits come last.
  // Another correct exp or log could give other ids: two keys are within rounding error.
  bool ambiguous = false;
};

Choice ChooseRanked(const Rules& rules, const Tensor& logits, int64_t row, const Tensor& bias);
// Ids of -1 get weight 0.
Choice WeighGiven(const Rules& rules, const Tensor& logits, int64_t row, std::vector<int64_t> ids);

}  // namespace moeroute::test
