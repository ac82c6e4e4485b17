#include "kernels/group/group_cuda.h"

#include <algorithm>
#include <bit>

#include "kernels/group/block_group.cuh"

namespace moeroute::kernels {
namespace {

constexpr int kMaxThreads = kMaxGroupWarps * kWarpSize;

__global__ void __launch_bounds__(kMaxThreads)
    GroupInOneLaunch(const Tiling tiling, const __grid_constant__ GroupArgs args) {
  const BlockGrouper grouper(tiling, SharedMemory());
  grouper.Clear();
  if (gridDim.x > 1) SyncCluster();
  AwaitEarlierKernels();
  const int32_t live_routes = LiveRoutes(args);
  FillOutputs(args);
  Tickets tickets;
  grouper.ReadBuckets(args, args.ids, live_routes, tickets);
  grouper.GroupInCluster(args, live_routes, tickets);
}

// What the first pass leaves for the last, which so never reads the caller's ids again.
struct Scratch {
  int32_t* counts;   // [tiles + 1][pitch]. After ScanTiles: those of earlier tiles.
  int32_t* tickets;  // A route: bucket << 16 | rank in the tile, or -1.
};

__global__ void __launch_bounds__(kMaxThreads)
    CountTiles(const Tiling tiling, const Scratch scratch, const __grid_constant__ GroupArgs args) {
  const BlockGrouper grouper(tiling, SharedMemory());
  grouper.Clear();
  AwaitEarlierKernels();
  FillOutputs(args);
  Tickets tickets;
  grouper.ReadBuckets(args, args.ids, LiveRoutes(args), tickets);
  grouper.Rank(args, tickets);
#pragma unroll 1
  for (int bucket = threadIdx.x; bucket < tiling.pitch; bucket += blockDim.x) {
    scratch.counts[size_t{blockIdx.x} * tiling.pitch + bucket] = grouper.SumOverWarps(bucket);
  }
  __syncthreads();
  grouper.ForRoutes(args, [&](int step, int route) {
    const Ticket& ticket = tickets[step];
    scratch.tickets[route] =
        ticket.bucket < 0 ? -1 : ticket.bucket << 16 | grouper.RankInTile(ticket);
  });
}

constexpr int kScanColumns = 8;
constexpr int kScanSlices = kMaxThreads / kScanColumns;

// An exclusive sum down each column of counts; the row after the last tile gets the totals.
__global__ void __launch_bounds__(kMaxThreads) ScanTiles(int32_t* counts, int tiles, int pitch) {
  auto* slice_sums = reinterpret_cast<int32_t*>(SharedMemory());
  const int slice = threadIdx.x / kScanColumns;
  const int per_slice = CeilDiv(tiles, kScanSlices);
  const int first = min(slice * per_slice, tiles);
  const int end = min(first + per_slice, tiles);
  int32_t* column = counts + blockIdx.x * kScanColumns + threadIdx.x % kScanColumns;
  AwaitEarlierKernels();
  int32_t sum = 0;
#pragma unroll 8
  for (int tile = first; tile < end; ++tile) sum += column[size_t(tile) * pitch];
  slice_sums[threadIdx.x] = sum;
  __syncthreads();
  sum = 0;
  for (int i = threadIdx.x % kScanColumns; i < threadIdx.x; i += kScanColumns) sum += slice_sums[i];
  for (int tile = first; tile < end; ++tile) sum += std::exchange(column[size_t(tile) * pitch], sum);
  if (slice == kScanSlices - 1) column[size_t(tiles) * pitch] = sum;
}

// Adds up the counts of every tile into `sums`, which starts as zeros. A thread takes four buckets
// of some of the tiles.
__device__ void SumTiles(const int32_t* counts, int pitch, int buckets, BucketCount* sums) {
  const int fours = CeilDiv(buckets, 4);
  const int slices = max(1, static_cast<int>(blockDim.x) / fours);
  for (int item = threadIdx.x; item < fours * slices; item += blockDim.x) {
    const int bucket = item % fours * 4;
    BucketCount mine[4];
#pragma unroll 8
    for (int tile = item / fours; tile < gridDim.x; tile += slices) {
      const int4 four = *reinterpret_cast<const int4*>(counts + tile * pitch + bucket);
      const int32_t values[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        mine[i].all += values[i];
        if (tile < blockIdx.x) mine[i].before += values[i];
      }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      atomicAdd(&sums[bucket + i].all, mine[i].all);
      atomicAdd(&sums[bucket + i].before, mine[i].before);
    }
  }
}

__global__ void __launch_bounds__(kMaxThreads)
    PlaceTiles(const Tiling tiling, const Scratch scratch, const bool scanned,
               const __grid_constant__ GroupArgs args) {
  auto* sums = reinterpret_cast<BucketCount*>(SharedMemory());
  const BlockGrouper grouper(tiling, reinterpret_cast<char*>(sums + tiling.pitch));
  for (int bucket = threadIdx.x; bucket < tiling.pitch; bucket += blockDim.x) sums[bucket] = {};
  __syncthreads();
  AwaitEarlierKernels();
  int32_t tickets[kMaxRoutesPerThread];
  grouper.ForRoutes(args, [&](int step, int route) { tickets[step] = scratch.tickets[route]; });
  const int32_t live_routes = LiveRoutes(args);
  if (!scanned) {
    SumTiles(scratch.counts, tiling.pitch, args.buckets, sums);
    __syncthreads();
  }
  grouper.LayOutBuckets(args, [&](int bucket) {
    if (!scanned) return sums[bucket];
    return BucketCount{scratch.counts[size_t{gridDim.x} * tiling.pitch + bucket],
                       scratch.counts[size_t{blockIdx.x} * tiling.pitch + bucket]};
  });
  grouper.ForRoutes(args, [&](int step, int route) {
    if (tickets[step] < 0) return;
    const int32_t bucket = tickets[step] >> 16;
    PlaceRoute(args, route, bucket, grouper.StartOf(bucket) + (tickets[step] & 0xFFFF), live_routes);
  });
}

struct Schedule {
  size_t CountBytes() const { return sizeof(int32_t) * (shape.blocks + 1) * tiling.pitch; }

  LaunchShape shape;  // one_cluster: GroupInOneLaunch.
  Tiling tiling;
};

Schedule ChooseSchedule(const GroupArgs& args, const GpuInfo& gpu) {
  const int most_warps = args.buckets > 2048 ? kMinGroupWarps : kMaxGroupWarps;
  const int most_threads = most_warps * kWarpSize;

  const int blocks = gpu.has_clusters && args.routes > kRoutesForOneBlock ? kMaxClusterBlocks : 1;
  const int tile_routes = CeilDiv(args.routes, blocks);
  if (tile_routes <= most_threads * kMaxRoutesPerThread) {
    const int warps = std::clamp(CeilDiv(std::max(tile_routes, args.buckets), kWarpSize),
                                 kMinGroupWarps, most_warps);
    const Tiling tiling(tile_routes, warps, args.buckets);
    const int bytes = tiling.SharedBytes(blocks > 1 ? blocks : 0);
    if (bytes <= gpu.max_shared_bytes) return {{blocks, warps, bytes, true}, tiling};
  }

  const int steps =
      std::min(CeilDiv(args.routes, kTilesWithoutScan * most_threads), kMaxRoutesPerThread);
  const Tiling tiling(steps * most_threads, most_warps, args.buckets);
  return {{CeilDiv(args.routes, tiling.tile_routes), most_warps, tiling.SharedBytes(0)}, tiling};
}

}  // namespace

cudaError_t LoadGroupKernels(const GpuInfo& gpu) {
  return LoadKernels(gpu, GroupInOneLaunch, CountTiles, ScanTiles, PlaceTiles);
}

size_t GroupScratchBytes(const GroupArgs& args, const GpuInfo& gpu) {
  const Schedule schedule = ChooseSchedule(args, gpu);
  return schedule.shape.one_cluster ? 0 : schedule.CountBytes() + sizeof(int32_t) * args.routes;
}

cudaError_t LaunchGroup(const GroupArgs& args, void* scratch_memory, const Queue& queue) {
  const Schedule schedule = ChooseSchedule(args, queue.gpu);
  const Tiling& tiling = schedule.tiling;
  LaunchShape shape = schedule.shape;
  if (shape.one_cluster) return Launch(GroupInOneLaunch, shape, queue, tiling, args);

  auto* words = static_cast<int32_t*>(scratch_memory);
  const Scratch scratch = {words, words + schedule.CountBytes() / sizeof(int32_t)};
  cudaError_t error = Launch(CountTiles, shape, queue, tiling, scratch, args);
  const bool scanned = shape.blocks > kTilesWithoutScan;
  if (error == cudaSuccess && scanned) {
    error = Launch(ScanTiles, {tiling.pitch / kScanColumns, kMaxGroupWarps, 4 * kMaxThreads}, queue,
                   scratch.counts, shape.blocks, tiling.pitch);
  }
  if (error != cudaSuccess) return error;
  // This pass ranks nothing, so it has no table of counts by warp.
  shape.shared_bytes += tiling.pitch * (static_cast<int>(sizeof(BucketCount)) - 2 * tiling.ranking_warps);
  return Launch(PlaceTiles, shape, queue, tiling, scratch, scanned, args);
}

}  // namespace moeroute::kernels
