#pragma once

#include "kernels/cuda/gpu.h"
#include "proto/mailbox.h"

namespace moeroute::server {

cudaError_t LoadAnswerKernel();
// Stores a lane's answer once the stream's earlier kernels have finished. Unlike a stream write, a
// kernel's launch overlaps them.
cudaError_t LaunchAnswer(proto::Word* word, proto::Word::Value answer, const kernels::Queue& queue);

}  // namespace moeroute::server
