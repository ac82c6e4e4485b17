#pragma once

#include "kernels/cuda/gpu.h"
#include "kernels/rows/scatter.h"
#include "kernels/rows/sum.h"

namespace moeroute::kernels {

cudaError_t LoadScatterKernels(const GpuInfo& gpu);
cudaError_t LaunchScatter(const ScatterArgs& args, const Queue& queue);

cudaError_t LoadSumKernels(const GpuInfo& gpu);
cudaError_t LaunchSum(const SumArgs& args, const Queue& queue);

}  // namespace moeroute::kernels
