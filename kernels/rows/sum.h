// Combine's arguments, and the scalar steps that both back ends share.
#pragma once

#include <cstdint>

#include "kernels/element.h"

namespace moeroute::kernels {

struct SumArgs {
  int32_t tokens = 0;
  int32_t topk = 0;
  int32_t hidden = 0;
  DType dtype = DType::kFloat32;

  const void* rows = nullptr;
  int64_t rows_stride = 0;
  int32_t row_count = 0;
  const float* weights = nullptr;
  Integers row_of_route;
  Integers ids;
  const int32_t* expert_map = nullptr;
  int32_t experts = INT32_MAX;

  float scale = 1;
  const void* shared = nullptr;
  int64_t shared_stride = 0;
  void* sums = nullptr;
};

// A route's row, or -1 if it is left out.
MOEROUTE_SHARED int32_t RowOf(const SumArgs& args, int32_t route) {
  const int32_t row =
      args.row_of_route.data == nullptr ? route : args.row_of_route.Below(args.row_count, route);
  if (args.ids.data == nullptr) return row;
  const int32_t id = args.ids.Below(args.experts, route);
  return id < 0 || (args.expert_map != nullptr && args.expert_map[id] < 0) ? -1 : row;
}

MOEROUTE_SHARED float WeightOf(const SumArgs& args, int32_t route) {
  return args.weights == nullptr ? 1 : args.weights[route];
}

}  // namespace moeroute::kernels
