#pragma once

#include "kernels/engine/backend.h"

namespace moeroute::kernels {

absl::StatusOr<Backend*> CudaBackendFor(Device gpu);

}  // namespace moeroute::kernels
