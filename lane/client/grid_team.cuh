// The threads of a kernel that performs a call. lane/protocol/team.h says what a team does.
#pragma once

#include "kernels/cuda/launch.cuh"
#include "lane/protocol/team.h"
#include "lane/protocol/timer.h"

namespace moeroute::lane {

// A call that waits and then copies much is launched twice: one block decides, and many copy.
enum class Phase : uint8_t { kWhole, kDecide, kCopy };

struct TeamSetup {
  GridScratch* scratch = nullptr;
  int64_t longest_wait_ns = 0;  // 0 for a call that waits for nobody.
  Phase phase = Phase::kWhole;
  int32_t blocks = 1;  // That copy.
};

// The deciders are the first warp of the first block.
class GridTeam {
 public:
  // `agreed` is kMaxAgreed words of shared memory.
  __device__ GridTeam(const TeamSetup& setup, uint64_t* agreed)
      : setup_(setup), agreed_(reinterpret_cast<Pick*>(agreed)) {}

  // While it waits, later kernels could take the room of those that it waits for.
  __device__ __forceinline__ void Begin() const {
    kernels::AwaitEarlierKernels(/*leaves_room=*/setup_.longest_wait_ns == 0);
  }
  __device__ Threads threads() const {
    return {blockIdx.x * blockDim.x + threadIdx.x, setup_.blocks * blockDim.x};
  }

  template <class Decide, class Record, class Copy>
  __device__ __forceinline__ bool Run(int count, Decide decide, Record record, Copy copy) const {
    const Threads all = threads();
    const bool is_decider = all.index < kernels::kWarpSize;
    const bool has_deciders = blockIdx.x == 0 && setup_.phase != Phase::kCopy;
    if (!has_deciders) {
      Hear(count);
    } else if (is_decider) {
      decide();
      __syncwarp();
      if (!Alone()) Tell(count);
    }
    __syncthreads();
    AdmitLaterKernels();
    if (!is_decider) {
      copy(Threads{all.index - kernels::kWarpSize, all.count - kernels::kWarpSize});
    } else if (has_deciders) {
      record();
    }
    return setup_.phase != Phase::kDecide;
  }
  __device__ Pick* agreed() const { return agreed_; }

  __device__ Threads deciders() const { return {threadIdx.x, kernels::kWarpSize}; }
  __device__ bool leads() const { return threadIdx.x == 0; }
  __device__ __forceinline__ bool Any(bool holds) const {
    __syncwarp();
    return __any_sync(kernels::kAllLanes, holds);
  }
  __device__ __forceinline__ void AdmitLaterKernels() const { kernels::AdmitLaterKernels(); }

  __device__ __forceinline__ bool Finish(Reach reach) const {
    if (Alone() && reach == Reach::kNobody) return leads();
    __syncthreads();  // After it, one thread's fence covers the others' writes too.
    if (!leads()) return false;
    Fence(reach);
    return Alone() || atomicInc(&setup_.scratch->finished, setup_.blocks - 1) == setup_.blocks - 1;
  }

 private:
  static constexpr int64_t kNsForTheDecidersToStart = 10'000'000'000;

  __device__ bool Alone() const { return setup_.blocks == 1 && setup_.phase == Phase::kWhole; }

  // What the deciders saw, other blocks read past their own caches, so the words need no fence.
  __device__ __forceinline__ void Tell(int count) const {
    const int first = threadIdx.x + (setup_.phase == Phase::kWhole);
#pragma unroll 1
    for (int i = 0; i < count; ++i) {
      Pick word = agreed_[i];
      word.agreed = 1;
#pragma unroll 1
      for (int block = first; block < setup_.blocks; block += kernels::kWarpSize)
        setup_.scratch->agreed[block * kMaxAgreed + i].Put(word);
    }
  }

  __device__ __forceinline__ void Hear(int count) const {
    if (threadIdx.x >= count) return;
    Word<Pick>& own = setup_.scratch->agreed[blockIdx.x * kMaxAgreed + threadIdx.x];
    Timer timer(2 * setup_.longest_wait_ns + kNsForTheDecidersToStart);
    Pick word;
    while (!(word = own.Peek()).agreed && !timer.Expired()) continue;
    agreed_[threadIdx.x] = word;
    own.Put({});
  }

  const TeamSetup& setup_;
  Pick* agreed_;
};

}  // namespace moeroute::lane
