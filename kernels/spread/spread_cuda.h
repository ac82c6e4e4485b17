#pragma once

#include "kernels/cuda/gpu.h"
#include "kernels/spread/spread.h"

namespace moeroute::kernels {

// Up to so many routes take one launch of one block. More are counted first, in tiles.
inline constexpr int kRoutesForOneSpreadingBlock = 1024;
inline constexpr int kSpreadingThreads = 512;
inline constexpr int kMostSpreadingTiles = 64;

cudaError_t LoadSpreadKernels(const GpuInfo& gpu);
size_t SpreadScratchBytes(const SpreadArgs& args);
cudaError_t LaunchSpread(const SpreadArgs& args, void* scratch, const Queue& queue);

}  // namespace moeroute::kernels
