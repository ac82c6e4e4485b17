#pragma once

#include "kernels/cuda/gpu.h"
#include "kernels/select/select.h"

namespace moeroute::kernels {

cudaError_t LoadSelectKernels(const GpuInfo& gpu);

// `id_copy` is null or has room for every output id.
cudaError_t LaunchSelect(const SelectArgs& args, int32_t* id_copy, const Queue& queue);

}  // namespace moeroute::kernels
