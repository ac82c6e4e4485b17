#pragma once

#include <cstddef>

#include "kernels/cuda/gpu.h"
#include "kernels/group/group.h"

namespace moeroute::kernels {

cudaError_t LoadGroupKernels(const GpuInfo& gpu);

// How much device memory LaunchGroup() needs as `scratch`, 16-byte aligned, with any contents.
size_t GroupScratchBytes(const GroupArgs& args);

cudaError_t LaunchGroup(const GroupArgs& args, void* scratch, const Queue& queue);

}  // namespace moeroute::kernels
