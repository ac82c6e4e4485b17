#pragma once

#include <absl/status/statusor.h>

#include "kernels/tensor.h"

namespace moeroute {

// A dense, uninitialised tensor with the dtype, shape and device of `shape`, in memory that a
// server on this host maps rather than copies, even from another container. So does any part of it.
absl::StatusOr<Tensor> AllocateShared(const Tensor& shape);

}  // namespace moeroute
