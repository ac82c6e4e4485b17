#include "server/answer.h"

#include "kernels/cuda/launch.cuh"

namespace moeroute::server {
namespace {

__global__ void Answer(proto::Word* const word, const proto::Word::Value answer) {
  kernels::AwaitEarlierKernels();
  if (threadIdx.x == 0) word->Store(answer);
}

}  // namespace

cudaError_t LoadAnswerKernel() { return kernels::LoadKernels({}, Answer); }

cudaError_t LaunchAnswer(proto::Word* word, proto::Word::Value answer,
                         const kernels::Queue& queue) {
  return kernels::Launch(Answer, {}, queue, word, answer);
}

}  // namespace moeroute::server
