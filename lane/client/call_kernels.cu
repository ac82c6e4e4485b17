#include "lane/client/call_kernels.h"

#include <algorithm>

#include "lane/client/grid_team.cuh"
#include "lane/protocol/count_call.h"
#include "lane/protocol/merged_calls.h"
#include "lane/protocol/source_calls.h"

namespace moeroute::lane {
namespace {

constexpr int kWarps = 12;  // With more, two blocks would not have the registers.
// Blocks take a microsecond to agree and to finish together, so a short copy has one.
constexpr int64_t kMostBytesForOneBlock = 24 << 10;
constexpr int64_t kBytesForABlock = 8 << 10;
static_assert(CountCall{.routes = CountCall::kMostRoutesWhenShowing}.bytes() <=
              kMostBytesForOneBlock);

// Blocks that wait can keep the kernel that they wait for from starting: a cluster needs eight
// empty multiprocessors side by side. So few may wait, and a larger copy has a launch of its own.
constexpr int kMostWaitingBlocks = 8;
constexpr int64_t kMostBytesForAWaitingBlock = 64 << 10;

template <class Call>
int MostWaitingBlocks(const Call& /*call*/) {
  return kMostWaitingBlocks;
}
// Several sources may share a GPU.
int MostWaitingBlocks(const ReceiveCall& call) {
  return std::max(kMostWaitingBlocks / call.sources, 1);
}
// It waits only when it is three steps ahead, which a source that receives never is.
int MostWaitingBlocks(const SendCall& call) {
  return call.tokens.from.data != nullptr ? kMostBlocks : kMostWaitingBlocks;
}

template <class Call>
__global__ void __launch_bounds__(kWarps* kernels::kWarpSize, 2)
    CallKernel(const __grid_constant__ Call call, const __grid_constant__ TeamSetup setup) {
  __shared__ uint64_t agreed[kMaxAgreed];
  GridTeam team(setup, agreed);
  Perform(call, team);
}

// A multiprocessor divides its memory anew only when it is empty. So a block that waits there would
// keep out the kernels that need much shared memory, unless it had asked for all. It may start
// beside the call before it, which must therefore have asked too.
template <class... Calls>
cudaError_t LoadCalls() {
  for (const void* kernel : {reinterpret_cast<const void*>(CallKernel<Calls>)...}) {
    const cudaError_t error = cudaFuncSetAttribute(
        kernel, cudaFuncAttributePreferredSharedMemoryCarveout, cudaSharedmemCarveoutMaxShared);
    if (error != cudaSuccess) return error;
  }
  return cudaSuccess;
}

}  // namespace

cudaError_t LoadCallKernels() {
  return LoadCalls<SubmitCall, WaitCall, ExpectCall, MergeCall, ReplyCall, SendCall, ReceiveCall,
                   CountCall>();
}

template <class Call>
cudaError_t LaunchCall(const Call& call, const kernels::Queue& queue) {
  const int64_t bytes = call.bytes();
  TeamSetup setup = {call.scratch()};
  if (bytes > kMostBytesForOneBlock)
    setup.blocks = std::min<int64_t>(bytes / kBytesForABlock, kMostBlocks);
  if constexpr (Call::kWaits) {
    setup.longest_wait_ns = call.longest_wait_ns();
    const int most = MostWaitingBlocks(call);
    if (bytes <= most * kMostBytesForAWaitingBlock) {
      setup.blocks = std::min(setup.blocks, most);
    } else {
      setup.phase = Phase::kDecide;
      const cudaError_t error = kernels::Launch(CallKernel<Call>, {1, 1}, queue, call, setup);
      if (error != cudaSuccess) return error;
      setup.phase = Phase::kCopy;
    }
  }
  return kernels::Launch(CallKernel<Call>, {setup.blocks, bytes > 0 ? kWarps : 2}, queue, call,
                         setup);
}

template cudaError_t LaunchCall(const SubmitCall&, const kernels::Queue&);
template cudaError_t LaunchCall(const WaitCall&, const kernels::Queue&);
template cudaError_t LaunchCall(const ExpectCall&, const kernels::Queue&);
template cudaError_t LaunchCall(const MergeCall&, const kernels::Queue&);
template cudaError_t LaunchCall(const ReplyCall&, const kernels::Queue&);
template cudaError_t LaunchCall(const CountCall&, const kernels::Queue&);
template cudaError_t LaunchCall(const SendCall&, const kernels::Queue&);
template cudaError_t LaunchCall(const ReceiveCall&, const kernels::Queue&);

}  // namespace moeroute::lane
