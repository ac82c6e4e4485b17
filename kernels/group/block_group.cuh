// A thread block's part in grouping. It takes one tile: a run of consecutive routes.
//
// A route's position is its bucket's start, plus the bucket's routes in earlier tiles, plus those
// in earlier warps of its tile, plus those before it in its warp. Nothing depends on timing.
#pragma once

#include "kernels/cuda/launch.cuh"
#include "kernels/group/group.h"
#include "kernels/group/tuning.h"

namespace moeroute::kernels {

struct Tiling {
  constexpr Tiling(int tile_routes, int warps, int buckets)
      : tile_routes(tile_routes),
        steps(CeilDiv(std::max(tile_routes, 1), warps * kWarpSize)),
        ranking_warps(CeilDiv(tile_routes, steps * kWarpSize)),
        pitch(CeilDiv(buckets + 1, 8) * 8) {}

  // `cluster_blocks` is 0 unless the blocks exchange their counts in shared memory.
  constexpr int SharedBytes(int cluster_blocks) const {
    return 4 * kWarpSize + pitch * (4 + 2 * ranking_warps + 2 * cluster_blocks);
  }

  int32_t tile_routes;
  int32_t steps;  // Routes a thread.
  int32_t ranking_warps;
  int32_t pitch;  // Of every table: room for the buckets of each stage, and one more.
};

// A route's bucket (-1 if it is dropped), and how many of the tile's routes precede it there.
struct Ticket {
  int32_t bucket;
  int32_t rank;
};
using Tickets = Ticket[kMaxRoutesPerThread];

// A bucket's routes in all tiles, and in those before this block's.
struct BucketCount {
  int32_t all = 0;
  int32_t before = 0;
};

// Every block of the grid shares the work.
__device__ __forceinline__ void FillInGrid(int32_t* values, int32_t count, int32_t value) {
  const int thread = blockIdx.x * blockDim.x + threadIdx.x;
  const int head = min(count, static_cast<int>(-reinterpret_cast<uintptr_t>(values) / 4 % 4));
  const int fours = (count - head) / 4;
#pragma unroll 2
  for (int i = thread; i < fours; i += gridDim.x * blockDim.x) {
    reinterpret_cast<int4*>(values + head)[i] = {value, value, value, value};
  }
  if (thread < head) values[thread] = value;
  if (head + 4 * fours + thread < count) values[head + 4 * fours + thread] = value;
}

// Gives the outputs the values that stand where no route lands.
__device__ __forceinline__ void FillOutputs(const GroupArgs& args) {
  if (args.total != nullptr) {
    FillInGrid(args.sorted_routes, args.sorted_capacity, args.routes);
    FillInGrid(args.block_experts, args.block_capacity, -1);
  } else if (args.membership != nullptr) {
#pragma unroll 1
    for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < args.rows * args.buckets;
         i += gridDim.x * blockDim.x) {
      args.membership[i] = 0;
    }
  }
}

class BlockGrouper {
 public:
  __device__ BlockGrouper(const Tiling& tiling, char* shared)
      : tiling_(tiling),
        warp_(Warp()),
        first_route_(blockIdx.x * tiling.tile_routes),
        first_in_tile_(warp_ * tiling.steps * kWarpSize + Lane()),
        warp_sums_(reinterpret_cast<int32_t*>(shared)),
        starts_(warp_sums_ + kWarpSize),
        warp_counts_(reinterpret_cast<uint16_t*>(starts_ + tiling.pitch)),
        tile_counts_(warp_counts_ + tiling.ranking_warps * tiling.pitch) {}

  // Comes before Rank(). Each warp clears its own counts.
  __device__ void Clear() const {
    if (warp_ >= tiling_.ranking_warps) return;
#pragma unroll 1
    for (int i = Lane(); i < tiling_.pitch / 8; i += kWarpSize) {
      reinterpret_cast<int4*>(MyCounts())[i] = {};
    }
    __syncwarp();
  }

  // Calls body(step, route) for each of this thread's routes.
  template <class Body>
  __device__ void ForRoutes(const GroupArgs& args, Body body) const {
#pragma unroll
    for (int step = 0; step < kMaxRoutesPerThread; ++step) {
      if (step >= tiling_.steps) break;
      const int in_tile = first_in_tile_ + step * kWarpSize;
      if (in_tile < tiling_.tile_routes && first_route_ + in_tile < args.routes) {
        body(step, first_route_ + in_tile);
      }
    }
  }

  template <class Ids>
  __device__ void ReadBuckets(const GroupArgs& args, const Ids& ids, int32_t live_routes,
                              Tickets& tickets) const {
    // All loads are issued before the first is needed.
    int64_t loaded[kMaxRoutesPerThread];
    ForRoutes(args, [&](int step, int route) { loaded[step] = route < live_routes ? ids[route] : -1; });
#pragma unroll
    for (Ticket& ticket : tickets) ticket = {-1, 0};
    ForRoutes(args, [&](int step, int route) {
      tickets[step].bucket = BucketOf(args, loaded[step], ids, route);
    });
  }

  // Ranks the routes within their warps, and ends with a barrier.
  __device__ void Rank(const GroupArgs& args, Tickets& tickets) const {
    if (warp_ < tiling_.ranking_warps) {
#pragma unroll
      for (int step = 0; step < kMaxRoutesPerThread; ++step) {
        if (step >= tiling_.steps) break;
        Ticket& ticket = tickets[step];
        const uint32_t peers = LanesWithSame(ticket.bucket, args.buckets);
        const int earlier = step > 0 && ticket.bucket >= 0 ? MyCounts()[ticket.bucket] : 0;
        ticket.rank = earlier + __popc(peers & LowerLanes());
        __syncwarp();
        if (ticket.bucket >= 0 && peers >> Lane() == 1) MyCounts()[ticket.bucket] = ticket.rank + 1;
        __syncwarp();
      }
    }
    __syncthreads();
  }

  // Turns a bucket's count in each warp into its count in earlier warps. Returns the tile's count.
  __device__ int32_t SumOverWarps(int bucket) const {
    int32_t sum = 0;
#pragma unroll 1
    for (int first = 0; first < tiling_.ranking_warps; first += 8) {
      uint16_t* column = warp_counts_ + first * tiling_.pitch + bucket;
      const int warps = tiling_.ranking_warps - first;
      int32_t counts[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) counts[i] = i < warps ? column[i * tiling_.pitch] : 0;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        if (i < warps) column[i * tiling_.pitch] = static_cast<uint16_t>(sum);
        sum += counts[i];
      }
    }
    return sum;
  }

  // After SumOverWarps() of every bucket, and a barrier.
  __device__ int32_t RankInTile(const Ticket& ticket) const {
    return ticket.rank + MyCounts()[ticket.bucket];
  }

  // Finds where this tile's routes start in each bucket, and ends with a barrier. Block 0 writes
  // the outputs that describe whole buckets. count_of(bucket) is called once for each.
  template <class CountOf>
  __device__ void LayOutBuckets(const GroupArgs& args, CountOf count_of) const {
    const int block_size = args.block_size.value();
    int32_t laid_out = 0;
#pragma unroll 1
    for (int first = 0; first < args.buckets; first += blockDim.x) {
      const int bucket = first + threadIdx.x;
      const BucketCount count = bucket < args.buckets ? count_of(bucket) : BucketCount{};
      const int32_t padded = args.block_size.Ceil(count.all) * block_size;
      if (first > 0) __syncthreads();
      const int32_t warp_sum = __reduce_add_sync(kAllLanes, padded);
      if (Lane() == 0) warp_sums_[warp_] = warp_sum;
      int32_t through_mine = padded;
#pragma unroll
      for (int distance = 1; distance < kWarpSize; distance *= 2) {
        const int32_t lower = __shfl_up_sync(kAllLanes, through_mine, distance);
        if (Lane() >= distance) through_mine += lower;
      }
      __syncthreads();
      const int32_t sum = Lane() < blockDim.x / kWarpSize ? warp_sums_[Lane()] : 0;
      const int32_t earlier_warps = __reduce_add_sync(kAllLanes, Lane() < warp_ ? sum : 0);
      if (bucket < args.buckets) {
        starts_[bucket] = laid_out + earlier_warps + through_mine - padded + count.before;
        if (blockIdx.x == 0) WriteCount(args, bucket, count.all);
      }
      laid_out += __reduce_add_sync(kAllLanes, sum);
    }
    if (threadIdx.x == 0) starts_[args.buckets] = laid_out;
    __syncthreads();
    if (blockIdx.x == 0) WriteTotals(args, starts_, threadIdx.x, blockDim.x);
  }

  // After LayOutBuckets().
  __device__ int32_t StartOf(int bucket) const { return starts_[bucket]; }

  // The whole of a stage, for a grid that is one block or one cluster. Comes after Clear() and
  // FillOutputs(), and once every block of the cluster is known to be running.
  __device__ void GroupInCluster(const GroupArgs& args, int32_t live_routes,
                                 Tickets& tickets) const {
    Rank(args, tickets);
    const int blocks = gridDim.x;
    if (blocks > 1) {
#pragma unroll 1
      for (int bucket = threadIdx.x; bucket < args.buckets; bucket += blockDim.x) {
        const auto count = static_cast<uint16_t>(SumOverWarps(bucket));
        uint16_t* mine = tile_counts_ + blockIdx.x * tiling_.pitch + bucket;
#pragma unroll
        for (int block = 0; block < kMaxClusterBlocks; ++block) {
          if (block < blocks) *InBlock(block, mine) = count;
        }
      }
      SyncCluster();  // Also puts every block's fill before any block's routes.
    }
    LayOutBuckets(args, [&](int bucket) {
      if (blocks == 1) return BucketCount{SumOverWarps(bucket), 0};
      BucketCount count;
#pragma unroll
      for (int block = 0; block < kMaxClusterBlocks; ++block) {
        const int32_t routes = block < blocks ? tile_counts_[block * tiling_.pitch + bucket] : 0;
        count.all += routes;
        if (block < blockIdx.x) count.before += routes;
      }
      return count;
    });
    ForRoutes(args, [&](int step, int route) {
      const Ticket& ticket = tickets[step];
      if (ticket.bucket < 0) return;
      PlaceRoute(args, route, ticket.bucket, StartOf(ticket.bucket) + RankInTile(ticket),
                 live_routes);
    });
  }

 private:
  __device__ uint16_t* MyCounts() const { return warp_counts_ + warp_ * tiling_.pitch; }

  // One ballot a bit: unlike __match_any_sync, its time does not depend on the values.
  static __device__ uint32_t LanesWithSame(int32_t bucket, int32_t buckets) {
    uint32_t peers = __ballot_sync(kAllLanes, bucket >= 0);
    const auto compare = [&](int bit) {
      const bool set = (bucket >> bit & 1) != 0;
      const uint32_t others = __ballot_sync(kAllLanes, set);
      peers &= set ? others : ~others;
    };
#pragma unroll
    for (int bit = 0; bit < 8; ++bit) compare(bit);
#pragma unroll 1
    for (int bit = 8; 1 << bit < buckets; ++bit) compare(bit);
    return peers;
  }

  const Tiling& tiling_;
  int warp_;
  int first_route_;
  int first_in_tile_;
  int32_t* warp_sums_;
  int32_t* starts_;
  uint16_t* warp_counts_;  // [ranking_warps][pitch].
  uint16_t* tile_counts_;  // [blocks][pitch], in a cluster.
};

}  // namespace moeroute::kernels
