// Adds one step's routes, of all a model's layers, to their totals. For the engines' plugins: it is
// not an operator, and not public.
#pragma once

#include <absl/status/status.h>

#include "kernels/tensor.h"

namespace moeroute::kernels {

struct Histogram {
  Tensor ids;             // Integer [layers, routes]: slots. Any other value is not counted.
  Tensor by_expert;       // int64 [layers, experts].
  Tensor by_rank;         // Optional: int64 [layers, ranks]. Each rank has a run of the slots.
  Tensor expert_of_slot;  // Optional: int64 [layers, slots]. By default a slot is its expert.
};

absl::Status AddToHistogram(const Histogram& call, Stream stream);

}  // namespace moeroute::kernels
