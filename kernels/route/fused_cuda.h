#pragma once

#include <optional>

#include "kernels/cuda/gpu.h"
#include "kernels/group/group.h"
#include "kernels/select/select.h"

namespace moeroute::kernels {

cudaError_t LoadFusedKernels(const GpuInfo& gpu);

// Runs a selection and all its groupings in one launch. Returns nothing, and launches nothing, if
// the batch is too large for that.
std::optional<cudaError_t> TryLaunchFused(const SelectArgs& select, const GroupStages& groups,
                                          const Queue& queue);

}  // namespace moeroute::kernels
