// Every block works out all the shares, and places the routes of its own tile.
#include "kernels/spread/spread_cuda.h"

#include "kernels/cuda/launch.cuh"

namespace moeroute::kernels {
namespace {

constexpr int kWarps = kSpreadingThreads / kWarpSize;

struct Tiles {
  Tiles(const SpreadArgs& args, void* scratch)
      : routes(args.routes <= kRoutesForOneSpreadingBlock
                   ? kRoutesForOneSpreadingBlock
                   : CeilDiv(args.routes, kMostSpreadingTiles * kSpreadingThreads) *
                         kSpreadingThreads),
        count(CeilDiv(args.routes, routes)),
        counts(static_cast<int32_t*>(scratch)) {}

  __device__ int Begin() const { return blockIdx.x * routes; }
  __device__ int End(const SpreadArgs& args) const { return min(Begin() + routes, args.routes); }

  int32_t routes;
  int32_t count;
  int32_t* counts;  // [count][experts], unless there is one tile.
};

template <class Body>
__device__ __forceinline__ void ForEach(int count, Body body) {
#pragma unroll 1
  for (int i = threadIdx.x; i < count; i += kSpreadingThreads) body(i);
}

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

__device__ __forceinline__ void SumTiles(const Tiles& tiles, const SpreadArgs& args,
                                         const Spreader& spreader, int expert) {
  int32_t all = 0;
  int32_t before = 0;
#pragma unroll 16
  for (int tile = 0; tile < tiles.count; ++tile) {
    const int32_t count = __ldcg(tiles.counts + tile * args.experts + expert);
    all += count;
    before += tile < blockIdx.x ? count : 0;
  }
  spreader.routes[expert] = all;
  spreader.placed[expert] = before;
}

// In each round an expert bids for its ranks, and takes its turn if no earlier one waits for any.
// The earliest of all always can, so the rounds are at most as many as the turns.
__device__ __forceinline__ void TakeTurns(const SpreadArgs& args, const Spreader& spreader) {
  for (;;) {
    bool bids = false;
    ForEach(args.experts, [&](int expert) {
      if (!spreader.HasTurnsLeft(expert)) return;
      bids = true;
      spreader.ForMarks(expert,
                        [&](int32_t& mark) { atomicMin(&mark, spreader.NextTurn(expert)); });
    });
    if (__syncthreads_or(bids) == 0) return;
    ForEach(args.experts, [&](int expert) {
      if (!spreader.HasTurnsLeft(expert)) return;
      // A winner may be changing a mark, but never to another's bid.
      bool wins = true;
      spreader.ForMarks(
          expert, [&](const volatile int32_t& mark) { wins &= mark == spreader.NextTurn(expert); });
      if (!wins) return;
      spreader.TakeTurn(expert);
      spreader.ForMarks(expert, [](int32_t& mark) { mark = INT32_MAX; });
    });
    __syncthreads();
  }
}

// The warps count off their routes one after another.
__device__ __forceinline__ void PlaceTile(const Tiles& tiles, const SpreadArgs& args,
                                          const Spreader& spreader) {
  const int warp = Warp();
#pragma unroll 1
  for (int first = tiles.Begin(); first < tiles.End(args); first += kSpreadingThreads) {
    const int route = first + threadIdx.x;
    const int32_t expert = route < args.routes ? ExpertOfRoute(args, route) : -1;
    const bool counts = expert >= 0 && spreader.IsReplicated(expert);
    const uint32_t peers = __match_any_sync(kAllLanes, counts ? expert : -1);
    const bool leads = counts && (peers & LowerLanes()) == 0;
    int32_t earlier = 0;
#pragma unroll 1
    for (int turn = 0; turn < kWarps && first + turn * kWarpSize < args.routes; ++turn) {
      if (turn == warp && leads) earlier = atomicAdd(spreader.placed + expert, __popc(peers));
      __syncthreads();
    }
    earlier = __shfl_sync(kAllLanes, earlier, __ffs(peers) - 1);
    if (expert >= 0) spreader.Place(route, expert, earlier + __popc(peers & LowerLanes()));
  }
}

__global__ void __launch_bounds__(kSpreadingThreads)
    SpreadTiles(const Tiles tiles, const __grid_constant__ SpreadArgs args) {
  auto* const memory = reinterpret_cast<int32_t*>(SharedMemory());
  const Spreader spreader(args, memory);
  ForEach(spreader.ClearedWords(), [&](int word) { memory[word] = 0; });
  ForEach(args.rank_count, [&](int rank) { spreader.marks()[rank] = INT32_MAX; });
  __syncthreads();
  AwaitEarlierKernels();
  if (SwitchedOff(args.only_if)) return;
  if (tiles.count == 1) CountTile(tiles, args, spreader.routes);
  ForEach(args.experts, [&](int expert) {
    if (tiles.count > 1) SumTiles(tiles, args, spreader, expert);
    spreader.Begin(expert);
  });
  TakeTurns(args, spreader);
  PlaceTile(tiles, args, spreader);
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
        Launch(CountTiles, {tiles.count, kWarps, 4 * args.experts}, queue, tiles, args);
    if (error != cudaSuccess) return error;
  }
  return Launch(SpreadTiles, {tiles.count, kWarps, static_cast<int>(Spreader::Bytes(args))}, queue,
                tiles, args);
}

}  // namespace moeroute::kernels
