#include "server/lane/step_kernels.h"

#include <algorithm>

#include "kernels/cuda/copy.cuh"

namespace moeroute::server {
namespace {

constexpr int kGatherWarps = 32;
constexpr int kAnswerWarps = 4;
constexpr int kCountedByABlock = 1024;
constexpr int kMostAnswerBlocks = 128;

// A block a source.
__global__ void __launch_bounds__(kGatherWarps* kernels::kWarpSize)
    Gather(const __grid_constant__ proto::Gathering gathering, const uint32_t step) {
  kernels::AwaitEarlierKernels();
  gathering.Take(step, blockIdx.x, false, threadIdx.x, blockDim.x, kernels::Crew::Block());
}

__global__ void Answer(proto::Word* const word, const proto::Word::Value answer,
                       const Tally tally) {
  kernels::AwaitEarlierKernels();
  const kernels::Crew crew = kernels::Crew::Grid();
  if (crew.thread == 0 && word != nullptr) word->Store(answer);
  __syncwarp();
  tally.Count(crew.thread, crew.threads);
}

}  // namespace

cudaError_t LoadStepKernels() { return kernels::LoadKernels({}, Gather, Answer); }

cudaError_t LaunchGather(const proto::Gathering& gathering, uint32_t step,
                         const kernels::Queue& queue) {
  return kernels::Launch(Gather, {gathering.sources, kGatherWarps}, queue, gathering, step);
}

cudaError_t LaunchAnswer(proto::Word* word, proto::Word::Value answer, const Tally& tally,
                         const kernels::Queue& queue) {
  const int counted = tally.aligns_every_id ? tally.routes : std::max(tally.routes, tally.capacity);
  const int blocks = std::clamp(counted / kCountedByABlock, 1, kMostAnswerBlocks);
  return kernels::Launch(Answer, {blocks, kAnswerWarps}, queue, word, answer, tally);
}

}  // namespace moeroute::server
