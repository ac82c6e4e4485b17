// A thread block's part in grouping. It takes one tile: a run of whole rows.
//
// A route's position is its bucket's start, plus the bucket's routes in earlier tiles, plus those
// in earlier warps of its tile, plus those before it in its warp. Nothing depends on timing.
#pragma once

#include "kernels/group/output_share.cuh"
#include "kernels/group/tuning.h"

namespace moeroute::kernels {

// The sizes of a block's tables.
struct Tiling {
  Tiling(int tile_routes, int warps, int buckets)
      : tile_routes(tile_routes),
        pitch(CeilDiv(buckets + 1, 8) * 8),
        warp_routes(CeilDiv(std::max(tile_routes, 1),
                            std::min(warps, kWarpCountBytes / (2 * pitch)) * kWarpSize) *
                    kWarpSize),
        ranking_warps(CeilDiv(tile_routes, warp_routes)) {}

  int SharedBytes() const {
    return AlignShared(4 * kWarpSize + pitch * (8 + 2 * ranking_warps) + 8 * tile_routes);
  }

  int32_t tile_routes;
  int32_t pitch;  // Of every table: room for the buckets of each stage, and one more.
  int32_t warp_routes;
  int32_t ranking_warps;
};

// How many warps a block needs to give each route and each bucket a thread, within the limits.
inline int WarpsFor(int routes, int buckets) {
  return std::clamp(CeilDiv(std::max(routes, buckets), kWarpSize), kMinGroupWarps, kMaxGroupWarps);
}

// A ticket is a route's bucket and its rank there, or negative if the route is dropped.
__device__ __forceinline__ int32_t TicketOf(int32_t bucket, int32_t rank) {
  return bucket * 65536 + rank;
}
__device__ __forceinline__ int32_t BucketOn(int32_t ticket) { return ticket >> 16; }
__device__ __forceinline__ int32_t RankOn(int32_t ticket) { return ticket & 0xFFFF; }

// A bucket's routes in all tiles, and in those before this block's.
struct BucketCount {
  int32_t all = 0;
  int32_t before = 0;
};

class BlockGrouper {
 public:
  // The tile has `routes` routes, from `first_route` on.
  __device__ __forceinline__ BlockGrouper(const Tiling& tiling, char* shared, int first_route,
                                          int routes)
      : tiling_(tiling),
        first_route_(first_route),
        routes_(routes),
        warp_(Warp()),
        warp_sums_(reinterpret_cast<int32_t*>(shared)),
        starts_(warp_sums_ + kWarpSize),
        map_(starts_ + tiling.pitch),
        warp_counts_(reinterpret_cast<uint16_t*>(map_ + tiling.pitch)),
        ids_(reinterpret_cast<int32_t*>(warp_counts_ + tiling.ranking_warps * tiling.pitch)),
        tickets_(ids_ + tiling.tile_routes) {}

  // The tile's ids, as NarrowId() gives them.
  __device__ int32_t* ids() const { return ids_; }

  // Comes before Rank(). Each warp clears its own counts.
  __device__ __forceinline__ void Clear() const {
    if (warp_ >= tiling_.ranking_warps) return;
#pragma unroll 1
    for (int i = Lane(); i < tiling_.pitch / 8; i += kWarpSize)
      reinterpret_cast<int4*>(MyCounts())[i] = {};
  }

  __device__ __forceinline__ void LoadMap(const GroupArgs& args) const {
    if (args.map == nullptr) return;
#pragma unroll 1
    for (int expert = threadIdx.x; expert < args.experts; expert += blockDim.x)
      map_[expert] = args.map[expert];
  }

  // Reads the tile's ids and the map, once, and fills this block's share of the outputs meanwhile.
  // Returns the number of live routes.
  __device__ __forceinline__ int32_t LoadAndFill(const GroupArgs& args) const {
    constexpr int kAtOnce = 4;
    const bool wide = args.ids.dtype == DType::kInt64;
    const int32_t last_signed = args.ids.dtype == DType::kUint32 ? -1 : INT32_MIN;
    const auto* words = static_cast<const int32_t*>(args.ids.data) + first_route_;
    int32_t loaded[kAtOnce];
#pragma unroll
    for (int step = 0; step < kAtOnce; ++step) {
      const int i = threadIdx.x + step * blockDim.x;
      if (!wide && i < routes_) loaded[step] = __ldcg(words + i);
    }
    const int32_t live_routes = LiveRoutes(args);
    FillOutputs(args);
    LoadMap(args);
    const int live = live_routes - first_route_;
#pragma unroll
    for (int step = 0; step < kAtOnce; ++step) {
      const int i = threadIdx.x + step * blockDim.x;
      const int32_t id =
          loaded[step] < last_signed ? args.experts : Clamp(loaded[step], -1, args.experts);
      if (!wide && i < routes_) ids_[i] = i < live ? id : -1;
    }
#pragma unroll 1
    for (int i = threadIdx.x + (wide ? 0 : kAtOnce * blockDim.x); i < routes_; i += blockDim.x) {
      ids_[i] = i < live ? NarrowId(args, args.ids[first_route_ + i]) : -1;
    }
    return live_routes;
  }

  // Ranks the routes within their warps, between two barriers.
  __device__ __forceinline__ void Rank(const GroupArgs& args) const {
    __syncthreads();
#pragma unroll 1
    for (int first = warp_ * tiling_.warp_routes; first < WarpEnd(); first += kWarpSize) {
      const int i = first + Lane();
      const int32_t bucket = i < routes_ ? BucketOf(args, map_, ids_, i) : -1;
      uint16_t& count = MyCounts()[max(bucket, 0)];
      const int earlier = count;
      const uint32_t peers = LanesWithSame(bucket, args.buckets);
      const int rank = earlier + __popc(peers & LowerLanes());
      __syncwarp();
      if (bucket >= 0 && peers >> Lane() == 1) count = rank + 1;
      if (i < routes_) tickets_[i] = TicketOf(bucket, rank);
      __syncwarp();
    }
    __syncthreads();
  }

  // Turns a bucket's count in each warp into its count in earlier warps. Returns the tile's count.
  __device__ __forceinline__ int32_t SumOverWarps(int bucket) const {
    constexpr int kAtOnce = 4;
    int32_t sum = 0;
    uint16_t* column = warp_counts_ + bucket;
#pragma unroll 1
    for (int left = tiling_.ranking_warps; left > 0;
         left -= kAtOnce, column += kAtOnce * tiling_.pitch) {
      int32_t counts[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) counts[i] = i < left ? column[i * tiling_.pitch] : 0;
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (i < left) column[i * tiling_.pitch] = static_cast<uint16_t>(sum);
        sum += counts[i];
      }
    }
    return sum;
  }

  // Calls body(route, ticket) with ranks that count through the tile. Comes after SumOverWarps()
  // of every bucket, and a barrier.
  template <class Body>
  __device__ __forceinline__ void ForTickets(Body body) const {
#pragma unroll 1
    for (int i = warp_ * tiling_.warp_routes + Lane(); i < WarpEnd(); i += kWarpSize) {
      const int32_t ticket = tickets_[i];
      body(first_route_ + i, ticket + MyCounts()[max(BucketOn(ticket), 0)]);
    }
  }

  // Finds where this tile's routes start in each bucket, and ends with a barrier. Block 0 writes
  // the outputs that describe whole buckets. count_of(bucket) is called once for each.
  template <class CountOf>
  __device__ __forceinline__ void LayOutBuckets(const GroupArgs& args, CountOf count_of) const {
    const int block_size = args.block_size.value();
    const bool writes_counts = blockIdx.x == 0 && args.counts != nullptr;
    int32_t laid_out = 0;
#pragma unroll 1
    for (int first = 0;; __syncthreads()) {
      const int bucket = first + threadIdx.x;
      const BucketCount count = bucket < args.buckets ? count_of(bucket) : BucketCount{};
      const int32_t padded = args.block_size.Ceil(count.all) * block_size;
      int32_t through_mine = padded;
#pragma unroll
      for (int distance = 1; distance < kWarpSize; distance *= 2) {
        const int32_t lower = __shfl_up_sync(kAllLanes, through_mine, distance);
        if (Lane() >= distance) through_mine += lower;
      }
      if (Lane() == kWarpSize - 1) warp_sums_[warp_] = through_mine;
      __syncthreads();
      const int32_t sum = Lane() < blockDim.x / kWarpSize ? warp_sums_[Lane()] : 0;
      const int32_t end =
          laid_out + __reduce_add_sync(kAllLanes, Lane() < warp_ ? sum : 0) + through_mine;
      if (bucket < args.buckets) starts_[bucket] = end - padded + count.before;
      if (bucket == args.buckets - 1) starts_[args.buckets] = end;
      if (MOEROUTE_RARELY(writes_counts) && bucket < args.buckets)
        WriteCount(args, bucket, count.all);
      if ((first += blockDim.x) >= args.buckets) break;
      laid_out += __reduce_add_sync(kAllLanes, sum);
    }
    __syncthreads();
    // The last warps have the fewest routes to place.
    if (blockIdx.x == 0) WriteTotals(args, starts_, blockDim.x - 1 - threadIdx.x, blockDim.x);
  }

  // After LayOutBuckets().
  template <class Mine>
  __device__ __forceinline__ void Place(const GroupArgs& args, int route, int32_t ticket,
                                        int32_t live_routes, Mine mine) const {
    if (ticket < 0) return;
    const int32_t bucket = BucketOn(ticket);
    PlaceRoute(args, map_, route, bucket, starts_[bucket] + RankOn(ticket), live_routes, mine);
  }

  // The rest of a stage whose only tile every block holds. Each writes the share that it filled.
  __device__ __forceinline__ void GroupOnlyTile(const GroupArgs& args, int32_t live_routes) const {
    Rank(args);
    LayOutBuckets(args, [&](int bucket) { return BucketCount{SumOverWarps(bucket), 0}; });
    ForTickets(
        [&](int route, int32_t ticket) { Place(args, route, ticket, live_routes, InOwnShare()); });
  }

 private:
  __device__ uint16_t* MyCounts() const { return warp_counts_ + warp_ * tiling_.pitch; }
  __device__ int WarpEnd() const { return min((warp_ + 1) * tiling_.warp_routes, routes_); }

  // One ballot a bit: unlike __match_any_sync, its time does not depend on the values.
  static __device__ __forceinline__ uint32_t LanesWithSame(int32_t bucket, int32_t buckets) {
    uint32_t peers = __ballot_sync(kAllLanes, bucket >= 0);
    uint32_t others = 0;
    const auto compare = [&](int bit) {
      asm volatile(
          "{ .reg .pred set; .reg .b32 word;"
          "  and.b32 word, %2, %3; setp.ne.u32 set, word, 0;"
          "  vote.sync.ballot.b32 word, set, 0xFFFFFFFF;"
          "  @set and.b32 %0, %0, word; @!set or.b32 %1, %1, word; }"
          : "+r"(peers), "+r"(others)
          : "r"(bucket), "r"(1 << bit));
    };
#pragma unroll
    for (int bit = 0; bit < 8; ++bit) compare(bit);
#pragma unroll 1
    for (int bit = 8; 1 << bit < buckets; ++bit) compare(bit);
    return peers & ~others;
  }

  const Tiling& tiling_;
  int first_route_;
  int routes_;
  int warp_;
  int32_t* warp_sums_;
  int32_t* starts_;
  int32_t* map_;
  uint16_t* warp_counts_;  // [ranking_warps][pitch].
  int32_t* ids_;
  int32_t* tickets_;
};

}  // namespace moeroute::kernels
