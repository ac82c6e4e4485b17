#pragma once

#include "kernels/cuda/gpu.h"

namespace moeroute::test {

// The kernel of a stage that the product does not have.
cudaError_t LoadNegate(const kernels::GpuInfo& gpu);
cudaError_t LaunchNegate(float* values, int count, const int* only_if, const kernels::Queue& queue);

}  // namespace moeroute::test
