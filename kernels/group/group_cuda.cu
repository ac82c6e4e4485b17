#include "kernels/group/group_cuda.h"

#include <algorithm>
#include <bit>

#include "kernels/group/block_group.cuh"
#include "kernels/size_limits.h"

namespace moeroute::kernels {
namespace {

constexpr int kMaxThreads = kMaxGroupWarps * kWarpSize;

template <bool kPlain>
__global__ void __launch_bounds__(kMaxThreads)
    GroupInOneLaunch(const Tiling tiling, const GroupArgs given) {
  const GroupArgs args = Assuming<kPlain>(given);
  const BlockGrouper grouper(tiling, SharedMemory(), 0, args.routes);
  grouper.Clear();
  AwaitEarlierKernels();
  if (SwitchedOff(args.only_if)) return;
  grouper.GroupOnlyTile(args, grouper.LoadAndFill(args));
}

// What the first pass leaves for the last, which so never reads the caller's ids again.
struct Scratch {
  int32_t tiles;
  uint16_t* counts;  // [tiles][pitch].
  int32_t* scanned;  // Null, or [tiles + 1][pitch]: the counts of all earlier tiles.
  int32_t* tickets;  // [routes].
};

__device__ __forceinline__ BlockGrouper GrouperOfTile(const Tiling& tiling, const GroupArgs& args,
                                                      int offset = 0) {
  const int first = blockIdx.x * tiling.tile_routes;
  return {tiling, SharedMemory(offset), first, min(tiling.tile_routes, args.routes - first)};
}

template <bool kPlain>
__global__ void __launch_bounds__(kMaxThreads)
    CountTiles(const Tiling tiling, const Scratch scratch, const GroupArgs given) {
  const GroupArgs args = Assuming<kPlain>(given);
  const BlockGrouper grouper = GrouperOfTile(tiling, args);
  grouper.Clear();
  AwaitEarlierKernels();
  if (SwitchedOff(args.only_if)) return;
  grouper.LoadAndFill(args);
  grouper.Rank(args);
#pragma unroll 1
  for (int bucket = threadIdx.x; bucket < tiling.pitch; bucket += blockDim.x) {
    scratch.counts[size_t{blockIdx.x} * tiling.pitch + bucket] = grouper.SumOverWarps(bucket);
  }
  if (!PlacesRoutes(args)) return;
  __syncthreads();
  grouper.ForTickets([&](int route, int32_t ticket) { scratch.tickets[route] = ticket; });
}

constexpr int kScanColumns = 8;
constexpr int kScanSlices = kMaxThreads / kScanColumns;

// An exclusive sum down each column of counts; the row after the last tile gets the totals.
__global__ void __launch_bounds__(kMaxThreads)
    ScanTiles(const Scratch scratch, const int pitch, const int32_t* const only_if) {
  auto* slice_sums = reinterpret_cast<int32_t*>(SharedMemory());
  const int slice = threadIdx.x / kScanColumns;
  const int per_slice = CeilDiv(scratch.tiles, kScanSlices);
  const int first = min(slice * per_slice, scratch.tiles);
  const int end = min(first + per_slice, scratch.tiles);
  const int column = blockIdx.x * kScanColumns + threadIdx.x % kScanColumns;
  const uint16_t* __restrict__ counts = scratch.counts + column;
  int32_t* __restrict__ scanned = scratch.scanned + column;
  AwaitEarlierKernels();
  if (SwitchedOff(only_if)) return;
  int32_t sum = 0;
#pragma unroll 4
  for (int tile = first; tile < end; ++tile) sum += counts[size_t(tile) * pitch];
  slice_sums[threadIdx.x] = sum;
  __syncthreads();
  sum = 0;
#pragma unroll 8
  for (int i = threadIdx.x % kScanColumns; i < threadIdx.x; i += kScanColumns) sum += slice_sums[i];
#pragma unroll 4
  for (int tile = first; tile < end; ++tile) {
    scanned[size_t(tile) * pitch] = std::exchange(sum, sum + counts[size_t(tile) * pitch]);
  }
  if (slice == kScanSlices - 1) scanned[size_t(scratch.tiles) * pitch] = sum;
}

// Adds up the counts of every tile into `sums`, which starts as zeros: [all, before][8][pitch / 8],
// so that a warp's additions meet no bank twice. A thread takes eight buckets of a few tiles, whose
// 16-bit counts cannot overflow.
__device__ __forceinline__ void SumTiles(const Scratch& scratch, int pitch, const Divisor& eights,
                                         int32_t* sums) {
  constexpr int kTiles = 8;
  static_assert(kTiles * std::max<int>(kMaxTileRoutes, kMaxExperts) < 65536);
#pragma unroll 1
  for (int item = threadIdx.x; item < eights.value() * CeilDiv(scratch.tiles, kTiles);
       item += blockDim.x) {
    const int first = eights.Floor(item) * kTiles;
    const int eight = item - eights.Floor(item) * eights.value();
    const auto* column = reinterpret_cast<const uint4*>(scratch.counts) + eight;
    uint4 counts[kTiles];
#pragma unroll
    for (int i = 0; i < kTiles; ++i)
      counts[i] = __ldcg(column + min(first + i, scratch.tiles - 1) * (pitch / 8));
    uint32_t pairs[8] = {};
#pragma unroll
    for (int i = 0; i < kTiles; ++i) {
      const uint32_t words[4] = {counts[i].x, counts[i].y, counts[i].z, counts[i].w};
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        pairs[j] += words[j] * (first + i < scratch.tiles);
        pairs[4 + j] += words[j] * (first + i < blockIdx.x);
      }
    }
#pragma unroll
    for (int i = 0; i < 16; ++i)
      atomicAdd(sums + i * (pitch / 8) + eight, pairs[i / 2] >> i % 2 * 16 & 0xFFFF);
  }
}

template <bool kPlain>
__global__ void __launch_bounds__(kMaxThreads, 2)
    PlaceTiles(const Tiling tiling, const Scratch scratch, const Divisor eights,
               const GroupArgs given) {
  const GroupArgs args = Assuming<kPlain>(given);
  constexpr int kAtOnce = kMaxTileRoutes / kMaxThreads;
  const int pitch = tiling.pitch;
  auto* sums = reinterpret_cast<int32_t*>(SharedMemory());
  const BlockGrouper grouper = GrouperOfTile(tiling, args, 8 * pitch);
#pragma unroll 1
  for (int i = threadIdx.x; i < 2 * pitch; i += blockDim.x) sums[i] = 0;
  __syncthreads();
  AwaitEarlierKernels(/*leaves_room=*/false);
  if (SwitchedOff(args.only_if)) return;
  const int first = blockIdx.x * tiling.tile_routes + threadIdx.x;
  const int end = PlacesRoutes(args) ? min(args.routes, (blockIdx.x + 1) * tiling.tile_routes) : 0;
  int32_t tickets[kAtOnce];
#pragma unroll
  for (int i = 0; i < kAtOnce; ++i)
    tickets[i] =
        first + i * kMaxThreads < end ? __ldcg(scratch.tickets + first + i * kMaxThreads) : -1;
  const int32_t live_routes = LiveRoutes(args);
  if (args.map_after) grouper.LoadMap(args);
  if (scratch.scanned == nullptr) {
    SumTiles(scratch, pitch, eights, sums);
    __syncthreads();
  }
  grouper.LayOutBuckets(args, [&](int bucket) -> BucketCount {
    const int32_t* sum = sums + bucket % 8 * (pitch / 8) + bucket / 8;
    if (scratch.scanned == nullptr) return {sum[0], sum[pitch]};
    return {scratch.scanned[size_t(scratch.tiles) * pitch + bucket],
            scratch.scanned[size_t{blockIdx.x} * pitch + bucket]};
  });
#pragma unroll
  for (int i = 0; i < kAtOnce; ++i)
    grouper.Place(args, first + i * kMaxThreads, tickets[i], live_routes, Anywhere());
#pragma unroll 1
  for (int route = first + kMaxTileRoutes; route < end;
       route += kMaxThreads) {  // One very long row.
    grouper.Place(args, route, scratch.tickets[route], live_routes, Anywhere());
  }
}

// For more than kRoutesForOneLaunch routes.
struct Passes {
  explicit Passes(const GroupArgs& args)
      : tiling(TileRoutes(args), kMaxGroupWarps, args.buckets),
        tiles(CeilDiv(args.routes, tiling.tile_routes)),
        count_bytes(sizeof(uint16_t) * tiles * tiling.pitch),
        scanned_bytes(tiles > kTilesWithoutScan ? sizeof(int32_t) * (tiles + 1) * tiling.pitch
                                                : 0) {}

  static int TileRoutes(const GroupArgs& args) {
    const int columns = args.columns.value();
    const int rows = std::max(CeilDiv(args.rows, kFewTiles), kMinTileRoutes / columns);
    return std::max(1, std::min(rows, kMaxTileRoutes / columns)) * columns;
  }

  Tiling tiling;
  int tiles;
  size_t count_bytes;
  size_t scanned_bytes;
};

}  // namespace

cudaError_t LoadGroupKernels(const GpuInfo& gpu) {
  return LoadKernels(gpu, GroupInOneLaunch<false>, GroupInOneLaunch<true>, CountTiles<false>,
                     CountTiles<true>, ScanTiles, PlaceTiles<false>, PlaceTiles<true>);
}

size_t GroupScratchBytes(const GroupArgs& args) {
  if (args.routes <= kRoutesForOneLaunch) return 0;
  const Passes passes(args);
  return passes.count_bytes + passes.scanned_bytes + sizeof(int32_t) * args.routes;
}

cudaError_t LaunchGroup(const GroupArgs& args, void* scratch_memory, const Queue& queue) {
  const bool plain = IsPlainAlignment(args);
  if (args.routes <= kRoutesForOneLaunch) {
    const int warps = WarpsFor(args.routes, args.buckets);
    const Tiling tiling(args.routes, warps, args.buckets);
    return Launch(plain ? GroupInOneLaunch<true> : GroupInOneLaunch<false>,
                  {BlocksForOutputs(args), warps, tiling.SharedBytes()}, queue, tiling, args);
  }
  const Passes passes(args);
  const Tiling& tiling = passes.tiling;
  auto* after_counts =
      reinterpret_cast<int32_t*>(static_cast<char*>(scratch_memory) + passes.count_bytes);
  const Scratch scratch = {passes.tiles, static_cast<uint16_t*>(scratch_memory),
                           passes.scanned_bytes > 0 ? after_counts : nullptr,
                           after_counts + passes.scanned_bytes / sizeof(int32_t)};
  cudaError_t error =
      Launch(plain ? CountTiles<true> : CountTiles<false>,
             {passes.tiles, kMaxGroupWarps, tiling.SharedBytes()}, queue, tiling, scratch, args);
  if (error == cudaSuccess && scratch.scanned != nullptr) {
    error = Launch(ScanTiles, {tiling.pitch / kScanColumns, kMaxGroupWarps, 4 * kMaxThreads}, queue,
                   scratch, tiling.pitch, args.only_if);
  }
  if (error != cudaSuccess) return error;
  // This pass has its sums, and of the grouper's tables only those for laying out.
  const int bytes = 8 * tiling.pitch + Tiling(0, 1, args.buckets).SharedBytes();
  return Launch(plain ? PlaceTiles<true> : PlaceTiles<false>,
                {PlacesRoutes(args) ? passes.tiles : 1, kMaxGroupWarps, bytes}, queue, tiling,
                scratch, Divisor(CeilDiv(args.buckets, 8)), args);
}

}  // namespace moeroute::kernels
