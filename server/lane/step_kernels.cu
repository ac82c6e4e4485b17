#include "server/lane/step_kernels.h"

#include "kernels/cuda/copy.cuh"

namespace moeroute::server {
namespace {

constexpr int kGatherWarps = 32;

// A block a source.
__global__ void __launch_bounds__(kGatherWarps* kernels::kWarpSize)
    Gather(const __grid_constant__ proto::Gathering gathering, const uint32_t step) {
  kernels::AwaitEarlierKernels();
  gathering.Take(step, blockIdx.x, false, threadIdx.x, blockDim.x, kernels::Crew::Block());
}

__global__ void Answer(proto::Word* const word, const proto::Word::Value answer) {
  kernels::AwaitEarlierKernels();
  if (threadIdx.x == 0) word->Store(answer);
}

}  // namespace

cudaError_t LoadStepKernels() { return kernels::LoadKernels({}, Gather, Answer); }

cudaError_t LaunchGather(const proto::Gathering& gathering, uint32_t step,
                         const kernels::Queue& queue) {
  return kernels::Launch(Gather, {gathering.sources, kGatherWarps}, queue, gathering, step);
}

cudaError_t LaunchAnswer(proto::Word* word, proto::Word::Value answer,
                         const kernels::Queue& queue) {
  return kernels::Launch(Answer, {}, queue, word, answer);
}

}  // namespace moeroute::server
