// The gate for many tokens on sm_90, with the bits of the other kernels.
#pragma once

#include "kernels/cuda/gpu.h"
#include "kernels/gate/product.h"

namespace moeroute::kernels {

cudaError_t LoadHopperGateKernels(const GpuInfo& gpu);
// For 16-bit weights, and rows that all start at multiples of 16 bytes.
cudaError_t LaunchHopperGate(const GateArgs& args, const Queue& queue);

}  // namespace moeroute::kernels
