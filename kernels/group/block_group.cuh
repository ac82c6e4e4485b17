// A thread block's part in grouping. It takes one tile: a run of whole rows.
//
// A route's position is its bucket's start, plus the bucket's routes in earlier tiles, plus those
// in earlier warps of its tile, plus those before it in its warp. Nothing depends on timing.
#pragma once

#include "kernels/group/output_share.cuh"
#include "kernels/group/tuning.h"

namespace moeroute::kernels {

// With kPlain, tells the compiler that IsPlainAlignment() holds.
template <bool kPlain>
__device__ __forceinline__ GroupArgs Assuming(GroupArgs args) {
  if constexpr (kPlain) {
    ForAssumptions(args, [](auto& field, auto value) { field = value; });
    __builtin_assume(args.sorted != nullptr);
  }
  return args;
}

inline constexpr int kLaneTableBits = 8;
inline constexpr int kLaneTableSize = 1 << kLaneTableBits;

// The sizes of a block's tables.
struct Tiling {
  Tiling(int tile_routes, int warps, int buckets)
      : tile_routes(tile_routes), pitch(CeilDiv(buckets + 1, 8) * 8) {
    const int most_words = kWarpCountBytes / (4 * pitch);
    warp_routes =
        CeilDiv(std::max(tile_routes, 1), std::min(warps, 2 * most_words) * kWarpSize) * kWarpSize;
    count_words = CeilDiv(tile_routes, 2 * warp_routes);
    count_stride = std::min(count_words | 1, most_words);
  }

  int SharedBytes() const {
    return AlignShared(4 * (kWarpSize + 2 * pitch + ClearedWords() + 2 * tile_routes));
  }
  // The counts by warp, and each ranking warp's table of lanes.
  constexpr int ClearedWords() const {
    return pitch * count_stride + 2 * count_words * kLaneTableSize;
  }

  int32_t tile_routes;
  int32_t pitch;         // Room for the buckets of each stage, and one more.
  int32_t warp_routes;   // That a warp ranks.
  int32_t count_words;   // A bucket's counts by warp, two to a word.
  int32_t count_stride;  // Odd if there is room, so that buckets fall in different banks.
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
        warp_counts_(reinterpret_cast<uint32_t*>(map_ + tiling.pitch)),
        lanes_(warp_counts_ + tiling.pitch * tiling.count_stride + warp_ * kLaneTableSize),
        ids_(map_ + tiling.pitch + tiling.ClearedWords()),
        tickets_(ids_ + tiling.tile_routes) {}

  // The tile's ids, as NarrowId() gives them.
  __device__ int32_t* ids() const { return ids_; }

  // Comes before Rank().
  __device__ __forceinline__ void Clear() const {
#pragma unroll 1
    for (int i = threadIdx.x; i < tiling_.ClearedWords() / 4; i += blockDim.x)
      reinterpret_cast<int4*>(warp_counts_)[i] = {};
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
      if (!wide && (step + 1) * blockDim.x >= routes_) return live_routes;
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
      const int32_t found = BucketOf(args, map_, ids_, min(i, routes_ - 1));
      const int32_t bucket = i < routes_ ? found : -1;
      uint16_t& count = MyCount(bucket);
      const int earlier = count;
      const uint32_t peers = LanesWithSame(bucket, args.buckets);
      const int rank = earlier + __popc(peers & LowerLanes());
      if (peers >> Lane() == 1) count = rank + 1;
      if (i < routes_) tickets_[i] = TicketOf(bucket, rank);
      __syncwarp();
    }
    __syncthreads();
  }

  // Turns a bucket's count in each warp into its count in earlier warps. Returns the tile's count.
  __device__ __forceinline__ int32_t SumOverWarps(int bucket) const {
    uint32_t* words = warp_counts_ + bucket * tiling_.count_stride;
    uint32_t pairs[kMaxGroupWarps / 2];
#pragma unroll
    for (int i = 0; i < kMaxGroupWarps / 2; ++i) pairs[i] = i < tiling_.count_words ? words[i] : 0;
    uint32_t sums = 0;  // In the low half, of the even warps so far; in the high half, of the odd.
#pragma unroll
    for (int i = 0; i < kMaxGroupWarps / 2; ++i) {
      if (i < tiling_.count_words) words[i] = (sums * 0x10001 >> 16) * 0x10001 + (pairs[i] << 16);
      sums += pairs[i];
    }
    return static_cast<int32_t>(sums * 0x10001 >> 16);
  }

  // Calls body(route, ticket) with ranks that count through the tile. Comes after SumOverWarps()
  // of every bucket, and a barrier.
  template <class Body>
  __device__ __forceinline__ void ForTickets(Body body) const {
#pragma unroll 1
    for (int i = warp_ * tiling_.warp_routes + Lane(); i < WarpEnd(); i += kWarpSize) {
      const int32_t ticket = tickets_[i];
      body(first_route_ + i, ticket + MyCount(BucketOn(ticket)));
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
      const int32_t through_mine = SumThroughLane(padded);
      if (Lane() == kWarpSize - 1) warp_sums_[warp_] = through_mine;
      __syncthreads();
      const int32_t sum = Lane() < blockDim.x / kWarpSize ? warp_sums_[Lane()] : 0;
      const int32_t end =
          laid_out + __reduce_add_sync(kAllLanes, Lane() < warp_ ? sum : 0) + through_mine;
      if (bucket < args.buckets) starts_[bucket] = end - padded + count.before;
      if (bucket == args.buckets - 1) starts_[args.buckets] = end;
      if (blockIdx.x == 0) WriteEnd(args, bucket, end - padded + count.all);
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
  // For a dropped route it is some other count.
  __device__ uint16_t& MyCount(int32_t bucket) const {
    return reinterpret_cast<uint16_t*>(warp_counts_ + max(bucket, 0) * tiling_.count_stride)[warp_];
  }
  __device__ int WarpEnd() const { return min((warp_ + 1) * tiling_.warp_routes, routes_); }

  // The lanes with the same bucket; none for a dropped route. They meet in a table by the bucket's
  // low bits, and vote on the rest: a vote on every bit takes several times as long.
  __device__ __forceinline__ uint32_t LanesWithSame(int32_t bucket, int32_t buckets) const {
    uint32_t& meeting = lanes_[bucket & (kLaneTableSize - 1)];
    if (bucket >= 0) atomicOr(&meeting, 1U << Lane());
    __syncwarp();
    uint32_t peers = bucket >= 0 ? meeting : 0;
    __syncwarp();
    if (peers >> Lane() == 1) meeting = 0;
#pragma unroll 1
    for (int bit = kLaneTableBits; 1 << bit < buckets; ++bit) {
      const bool set = (bucket >> bit & 1) != 0;
      peers &= __ballot_sync(kAllLanes, set) ^ (set ? 0 : kAllLanes);
    }
    return peers;
  }

  const Tiling& tiling_;
  int first_route_;
  int routes_;
  int warp_;
  int32_t* warp_sums_;
  int32_t* starts_;
  int32_t* map_;
  uint32_t* warp_counts_;  // [pitch][count_stride].
  uint32_t* lanes_;        // This warp's; all zeros between steps.
  int32_t* ids_;
  int32_t* tickets_;
};

}  // namespace moeroute::kernels
