// What a server launches before and after a lane's route.
#pragma once

#include "kernels/cuda/gpu.h"
#include "proto/ring.h"
#include "server/lane/tally.h"

namespace moeroute::server {

cudaError_t LoadStepKernels();
// For a step that has all its entries.
cudaError_t LaunchGather(const proto::Gathering& gathering, uint32_t step,
                         const kernels::Queue& queue);
// Stores the answer, unless `word` is null, once all earlier work is visible. That costs less than
// a stream's own write. Then counts.
cudaError_t LaunchAnswer(proto::Word* word, proto::Word::Value answer, const Tally& tally,
                         const kernels::Queue& queue);

}  // namespace moeroute::server
