// Grouping: a stable counting sort of routes into buckets. Alignment, permutation, load counts and
// both dispatch forms are this, with different buckets and outputs. This file holds the arguments,
// and the scalar steps that both back ends share.
#pragma once

#include <array>
#include <cstdint>

#include "kernels/partition.h"

namespace moeroute::kernels {

// Which bucket a route goes to. Only kEveryId keeps routes whose id is not an expert's.
enum class Bucketing : int32_t {
  kExpert,        // Its expert's, after `map` unless `map_after`.
  kEveryId,       // The same, with a first bucket for negative ids and a last for ids too large.
  kRoutedExpert,  // Its expert's, leaving out the shared slot that ends each rank's ids.
  kOncePerRow,    // Its rank's or node's; of a row's routes to one bucket, only the first counts.
};

struct GroupArgs {
  Integers ids;
  const int32_t* live_rows = nullptr;
  const int32_t* only_if = nullptr;  // As SelectArgs'.
  int32_t rows = 0;
  Divisor columns;
  int32_t routes = 0;
  int32_t experts = 0;

  int32_t buckets = 0;
  Bucketing bucketing = Bucketing::kExpert;
  const int32_t* map = nullptr;
  bool map_after = false;     // Maps only the blocks' labels.
  int32_t local_experts = 0;  // It maps to ids below this.
  Partition ranks;
  int32_t log2_ranks_per_bucket = 0;
  Divisor block_size;  // Each bucket is padded to a multiple of it.

  // In the sorted, padded order: an alignment's routes or, with `positions`, a permutation's
  // experts.
  int32_t* sorted = nullptr;
  int32_t sorted_capacity = 0;
  int32_t block_capacity = 0;
  int32_t* block_experts = nullptr;
  int32_t* total = nullptr;
  int32_t* positions = nullptr;  // Of each route.
  int32_t* ends = nullptr;       // Of each local expert's routes.

  int32_t* counts = nullptr;      // Optional: routes a bucket, without kEveryId's two extra.
  uint8_t* membership = nullptr;  // Optional: [rows, buckets].

  // The dispatch plan's outputs, with kEveryId.
  const float* weights = nullptr;
  int32_t* sorted_tokens = nullptr;
  float* sorted_weights = nullptr;
  int32_t* rank_counts = nullptr;
  int32_t* rank_starts = nullptr;
};

// The groupings of one call. At most: load, three for the layout, the plan, and alignment.
struct GroupStages {
  const GroupArgs* begin() const { return stages.data(); }
  const GroupArgs* end() const { return stages.data() + count; }

  int32_t count = 0;
  std::array<GroupArgs, 6> stages;
};

// The id itself if it is an expert's, else -1 or `experts`, whichever is nearer.
MOEROUTE_SHARED int32_t NarrowId(const GroupArgs& args, int64_t id) {
  return static_cast<int32_t>(Clamp<int64_t>(id, -1, args.experts));
}

// `map` is args.map or a copy of it.
MOEROUTE_SHARED int32_t MappedExpert(const GroupArgs& args, const volatile int32_t* map,
                                     int32_t id) {
  if (args.map == nullptr) return id;
  const int32_t mapped = map[id];
  return mapped >= 0 && mapped < args.local_experts ? mapped : -1;
}

// The bucket of a route, or -1 if it is dropped. ids[i] is NarrowId() of route i, counted from the
// start of any row.
MOEROUTE_SHARED int32_t BucketOf(const GroupArgs& args, const int32_t* map, const int32_t* ids,
                                 int32_t route) {
  const int32_t id = ids[route];
  const bool valid = static_cast<uint32_t>(id) < static_cast<uint32_t>(args.experts);
  if (MOEROUTE_MOSTLY(args.bucketing == Bucketing::kExpert)) {
    if (!valid) return -1;
    return args.map_after ? id : MappedExpert(args, map, id);
  }
  if (args.bucketing == Bucketing::kEveryId) return id + 1;
  if (!valid) return -1;
  const int32_t part = args.ranks.PartOf(id) >> args.log2_ranks_per_bucket;
  const int32_t low = args.ranks.FirstOf(part << args.log2_ranks_per_bucket);
  const int32_t high = args.ranks.FirstOf((part + 1) << args.log2_ranks_per_bucket) - 1;
  if (args.bucketing == Bucketing::kRoutedExpert) return id == high ? -1 : id - part;
  const int32_t row_start = args.columns.Floor(route) * args.columns.value();
  for (int32_t earlier = route - 1; earlier >= row_start; --earlier) {
    if (ids[earlier] >= low && ids[earlier] <= high) return -1;
  }
  return part;
}

// Later routes are not read, and count as having id -1.
MOEROUTE_SHARED int32_t LiveRoutes(const GroupArgs& args) {
  return LiveRows(args.live_rows, args.rows) * args.columns.value();
}

MOEROUTE_SHARED void WriteCount(const GroupArgs& args, int32_t bucket, int32_t count) {
  if (args.counts == nullptr) return;
  if (args.bucketing != Bucketing::kEveryId) {
    args.counts[bucket] = count;
  } else if (bucket >= 1 && bucket <= args.experts) {
    args.counts[bucket - 1] = count;
  }
}

MOEROUTE_SHARED void WriteEnd(const GroupArgs& args, int32_t bucket, int32_t end) {
  if (args.ends != nullptr && bucket < args.local_experts) args.ends[bucket] = end;
}

// What `sorted` holds where no route lands.
MOEROUTE_SHARED int32_t SortedPadding(const GroupArgs& args) {
  return args.positions != nullptr ? -1 : args.routes;
}

// Writes what follows from the buckets' starts; starts[buckets] is the end of the last. The work
// is shared out: a caller takes every `step`-th item from `first`.
MOEROUTE_SHARED void WriteTotals(const GroupArgs& args, const int32_t* starts, int32_t first,
                                 int32_t step) {
  if (args.total != nullptr && first == 0) *args.total = starts[args.buckets];
  if (args.rank_starts == nullptr) return;
  for (int32_t rank = first; args.ranks.FirstOf(rank) < args.experts; rank += step) {
    const int32_t start = starts[1 + args.ranks.FirstOf(rank)];
    args.rank_starts[rank] = start;
    args.rank_counts[rank] = starts[1 + args.ranks.FirstOf(rank + 1)] - start;
  }
}

MOEROUTE_SHARED bool PlacesRoutes(const GroupArgs& args) {
  return args.sorted != nullptr || args.sorted_tokens != nullptr || args.membership != nullptr;
}

// Records that a route of `bucket` is at `position` of the sorted, padded order. It writes only
// where mine(array, index) holds.
template <class Mine>
MOEROUTE_SHARED void PlaceRoute(const GroupArgs& args, const int32_t* map, int32_t route,
                                int32_t bucket, int32_t position, int32_t live_routes,
                                const Mine& mine) {
  if (MOEROUTE_RARELY(args.positions != nullptr)) {
    if (mine(args.sorted, position)) args.sorted[position] = bucket;
    if (mine(args.positions, route)) args.positions[route] = position;
  } else if (MOEROUTE_MOSTLY(args.sorted != nullptr)) {
    if (mine(args.sorted, position)) args.sorted[position] = route;
    const int32_t block = args.block_size.Floor(position);
    if (block * args.block_size.value() == position && mine(args.block_experts, block)) {
      args.block_experts[block] = args.map_after ? MappedExpert(args, map, bucket) : bucket;
    }
  } else if (args.sorted_tokens != nullptr) {
    if (!mine(args.sorted_tokens, position)) return;
    args.sorted_tokens[position] = args.columns.Floor(route);
    args.sorted_weights[position] = route < live_routes ? args.weights[route] : 0.0F;
  } else if (args.membership != nullptr) {
    const int32_t index = args.columns.Floor(route) * args.buckets + bucket;
    if (mine(args.membership, index)) args.membership[index] = 1;
  }
}

}  // namespace moeroute::kernels
