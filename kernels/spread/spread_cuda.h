#pragma once

#include "kernels/cuda/gpu.h"
#include "kernels/spread/spread.h"

namespace moeroute::kernels {

cudaError_t LoadSpreadKernels(const GpuInfo& gpu);
size_t SpreadScratchBytes(const SpreadArgs& args);
cudaError_t LaunchSpread(const SpreadArgs& args, void* scratch, const Queue& queue);

}  // namespace moeroute::kernels
