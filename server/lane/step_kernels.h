// What a server launches before and after a lane's route.
#pragma once

#include "kernels/cuda/gpu.h"
#include "proto/ring.h"

namespace moeroute::server {

cudaError_t LoadStepKernels();
// For a step that has all its entries.
cudaError_t LaunchGather(const proto::Gathering& gathering, uint32_t step,
                         const kernels::Queue& queue);
// Stores the answer once all earlier work is visible. It costs less than a stream's own write.
cudaError_t LaunchAnswer(proto::Word* word, proto::Word::Value answer, const kernels::Queue& queue);

}  // namespace moeroute::server
