// The unusual rules have a kernel of their own, so that they cost the others nothing.
#pragma once

#include "kernels/cuda/gpu.h"
#include "kernels/select/select.h"

namespace moeroute::kernels {

cudaError_t LoadUnusualKernel(const GpuInfo& gpu);
// As LaunchSelect().
cudaError_t LaunchUnusual(const SelectArgs& args, int32_t* id_copy, const Queue& queue);

}  // namespace moeroute::kernels
