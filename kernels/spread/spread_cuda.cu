// Every block works out all the shares, and places the routes of its own tile.
#include "kernels/spread/spread_cuda.h"

#include <utility>

#include "kernels/size_limits.h"
#include "kernels/spread/block_spread.cuh"

namespace moeroute::kernels {
namespace {

constexpr int kQueueBytes = 4 * kSpreadingThreads;
// As much as every supported GPU has.
static_assert(kQueueBytes + BlockSpreader::SharedBytes(kMaxExperts, kMaxExperts, kMaxSpreadRanks) <=
              99 << 10);

struct Tiles {
  Tiles(const SpreadArgs& args, void* scratch)
      : routes(args.routes <= kRoutesForOneSpreadingBlock
                   ? kRoutesForOneSpreadingBlock
                   : CeilDiv(args.routes, kMostSpreadingTiles * kSpreadingThreads) *
                         kSpreadingThreads),
        count(CeilDiv(args.routes, routes)),
        experts(args.experts),
        counts(static_cast<int32_t*>(scratch)) {}

  __device__ int Begin() const { return blockIdx.x * routes; }
  __device__ int End(const SpreadArgs& args) const { return min(Begin() + routes, args.routes); }

  int32_t routes;
  int32_t count;
  Divisor experts;
  int32_t* counts;  // [count][experts], unless there is one tile.
};

__device__ __forceinline__ void CountTile(const Tiles& tiles, const SpreadArgs& args,
                                          int32_t* counts) {
  ForEach(tiles.End(args) - tiles.Begin(), [&](int i) {
    const int32_t expert = ExpertOfRoute(args, tiles.Begin() + i);
    if (expert >= 0) atomicAdd(counts + expert, 1);
  });
  __syncthreads();
}

__global__ void __launch_bounds__(kSpreadingThreads)
    CountTiles(const Tiles tiles, const SpreadArgs args) {
  auto* const counts = reinterpret_cast<int32_t*>(SharedMemory());
  ForEach(args.experts, [&](int expert) { counts[expert] = 0; });
  __syncthreads();
  AwaitEarlierKernels();
  if (SwitchedOff(args.only_if)) return;
  CountTile(tiles, args, counts);
  ForEach(args.experts,
          [&](int expert) { tiles.counts[blockIdx.x * args.experts + expert] = counts[expert]; });
}

// A thread takes one expert's counts in a few tiles.
__device__ __forceinline__ void SumTiles(const Tiles& tiles, const SpreadArgs& args,
                                         const BlockSpreader& spreader) {
  constexpr int kAtOnce = 16;
  ForEach(args.experts * CeilDiv(tiles.count, kAtOnce), [&](int item) {
    const int first = tiles.experts.Floor(item) * kAtOnce;
    const int expert = item - tiles.experts.Floor(item) * args.experts;
    int32_t counts[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i)
      counts[i] = __ldcg(tiles.counts + min(first + i, tiles.count - 1) * args.experts + expert);
    int32_t all = 0;
    int32_t before = 0;
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      all += counts[i] * (first + i < tiles.count);
      before += counts[i] * (first + i < blockIdx.x);
    }
    atomicAdd(spreader.routes() + expert, all);
    if (const int counter = spreader.CounterOf(expert); counter >= 0)
      atomicAdd(spreader.placed() + counter, before);
  });
  __syncthreads();
}

// How many routes came before this thread's on its counter. A warp's routes on one counter queue up
// as one, and the first warp counts the queue off in order.
__device__ __forceinline__ int32_t CountOff(int counter, int32_t* counters, int32_t* queue) {
  const uint32_t peers = __match_any_sync(kAllLanes, counter);
  const bool leads = counter >= 0 && (peers & LowerLanes()) == 0;
  queue[threadIdx.x] = leads ? counter << 8 | __popc(peers) : 0;
  __syncthreads();
  if (Warp() == 0) {
    int32_t entries[kSpreadingWarps];
#pragma unroll
    for (int i = 0; i < kSpreadingWarps; ++i) entries[i] = queue[i * kWarpSize + threadIdx.x];
    // With no branch the additions overlap, so an idle lane adds nothing to its own entry.
#pragma unroll
    for (int32_t& entry : entries) {
      entry = atomicAdd(entry != 0 ? counters + (entry >> 8) : queue + threadIdx.x, entry & 0xFF);
      __syncwarp();
    }
#pragma unroll
    for (int i = 0; i < kSpreadingWarps; ++i) queue[i * kWarpSize + threadIdx.x] = entries[i];
  }
  __syncthreads();
  return __shfl_sync(kAllLanes, queue[threadIdx.x], __ffs(peers) - 1) +
         __popc(peers & LowerLanes());
}

__global__ void __launch_bounds__(kSpreadingThreads)
    SpreadTiles(const Tiles tiles, const __grid_constant__ SpreadArgs args) {
  auto* const queue = reinterpret_cast<int32_t*>(SharedMemory());
  BlockSpreader spreader(args, SharedMemory(kQueueBytes));
  // The map may be read already: the kernel before is this call's, and has made its own wait.
  spreader.Prepare();
  AwaitEarlierKernels();
  if (SwitchedOff(args.only_if)) return;
  const int end = tiles.End(args);
  const auto expert_of = [&](int route) { return route < end ? ExpertOfRoute(args, route) : -1; };
  int32_t next = expert_of(tiles.Begin() + threadIdx.x);
  if (tiles.count == 1) {
    CountTile(tiles, args, spreader.routes());
  } else {
    SumTiles(tiles, args, spreader);
  }
  spreader.Share();
#pragma unroll 1
  for (int first = tiles.Begin(); first < end; first += kSpreadingThreads) {
    const int route = first + threadIdx.x;
    const int32_t expert = std::exchange(next, expert_of(route + kSpreadingThreads));
    const int32_t number = CountOff(spreader.CounterOf(expert), spreader.placed(), queue);
    if (expert >= 0) SendRoute(args, route, spreader.SlotFor(expert, number));
  }
}

}  // namespace

cudaError_t LoadSpreadKernels(const GpuInfo& gpu) {
  return LoadKernels(gpu, CountTiles, SpreadTiles);
}

size_t SpreadScratchBytes(const SpreadArgs& args) {
  const int tiles = Tiles(args, nullptr).count;
  return tiles > 1 ? sizeof(int32_t) * tiles * args.experts : 0;
}

cudaError_t LaunchSpread(const SpreadArgs& args, void* scratch, const Queue& queue) {
  const Tiles tiles(args, scratch);
  if (tiles.count == 0) return cudaSuccess;
  if (tiles.count > 1) {
    const cudaError_t error =
        Launch(CountTiles, {tiles.count, kSpreadingWarps, 4 * args.experts}, queue, tiles, args);
    if (error != cudaSuccess) return error;
  }
  const int bytes =
      kQueueBytes + BlockSpreader::SharedBytes(args.experts, args.slots, args.rank_count);
  return Launch(SpreadTiles, {tiles.count, kSpreadingWarps, bytes}, queue, tiles, args);
}

}  // namespace moeroute::kernels
