// For the vLLM plugin's shadow mode. It is not an operator, and not public.
#pragma once

#include <absl/status/status.h>

#include "kernels/route/route.h"

namespace moeroute::kernels {

struct Comparison {
  Tensor weights;  // Theirs.
  Tensor ids;
  // int64 [4]. A token has our experts, others whose scores are within rounding, different ones,
  // or those that follow from their gate's rounding.
  Tensor counts;
  Tensor own_logits;  // Optional: those of our gate, and the ids that follow from them.
  Tensor own_ids;
};

// Adds each token to one of the counts. `ours` is a selection from their logits that has run. On a
// GPU this queues one kernel.
absl::Status Compare(const Route& ours, const Comparison& with, Stream stream);

}  // namespace moeroute::kernels
