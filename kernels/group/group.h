// Grouping: a stable counting sort of routes into buckets. Alignment, load counts and both
// dispatch forms are this, with different buckets and outputs. This file holds the arguments, and
// the scalar steps that both back ends share.
#pragma once

#include <array>
#include <cstdint>

#include "kernels/element.h"

namespace moeroute::kernels {

// Which bucket a route goes to. Only kEveryId keeps routes whose id is not an expert's.
enum class Bucketing : int32_t {
  kExpert,        // Its expert's, after `map_before`.
  kEveryId,       // The same, with a first bucket for negative ids and a last for ids too large.
  kRoutedExpert,  // Its expert's, leaving out the shared slot that ends each `width` ids.
  kOncePerRow,    // id / `width`; of a row's routes to one bucket, only the first counts.
};

struct GroupArgs {
  Integers ids;
  const int32_t* live_rows = nullptr;
  int32_t rows = 0;
  Divisor columns;
  int32_t routes = 0;
  int32_t experts = 0;

  int32_t buckets = 0;
  Bucketing bucketing = Bucketing::kExpert;
  const int32_t* map_before = nullptr;
  Divisor width;
  Divisor block_size;  // Each bucket is padded to a multiple of it.

  // Alignment's outputs, if `total` is set.
  int32_t* total = nullptr;
  int32_t* sorted_routes = nullptr;
  int32_t* block_experts = nullptr;
  int32_t sorted_capacity = 0;
  int32_t block_capacity = 0;
  const int32_t* map_after = nullptr;

  int32_t* counts = nullptr;  // Optional: routes a bucket, without kEveryId's two extra.
  uint8_t* membership = nullptr;  // Optional: [rows, buckets].

  // The dispatch plan's outputs, with kEveryId. A rank has `width` experts.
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

MOEROUTE_SHARED int32_t MappedExpert(const GroupArgs& args, const volatile int32_t* map, int32_t id) {
  if (map == nullptr) return id;
  const int32_t mapped = map[id];
  return mapped >= 0 && mapped < args.experts ? mapped : -1;
}

// The bucket of a route whose id is `wide_id`, or -1 if it is dropped. ids[i] is the id of route i.
template <class Ids>
MOEROUTE_SHARED int32_t BucketOf(const GroupArgs& args, int64_t wide_id, const Ids& ids, int32_t route) {
  const bool valid = static_cast<uint64_t>(wide_id) < static_cast<uint64_t>(args.experts);
  const auto id = static_cast<int32_t>(wide_id);
  if (args.bucketing == Bucketing::kExpert) {
    return valid ? MappedExpert(args, args.map_before, id) : -1;
  }
  if (args.bucketing == Bucketing::kEveryId) {
    if (valid) return id + 1;
    return wide_id < 0 ? 0 : args.experts + 1;
  }
  if (!valid) return -1;
  const int32_t part = args.width.Floor(id);
  const int32_t low = part * args.width.value();
  const int32_t high = low + args.width.value() - 1;
  if (args.bucketing == Bucketing::kRoutedExpert) return id == high ? -1 : id - part;
  const int32_t row_start = args.columns.Floor(route) * args.columns.value();
  for (int32_t earlier = route - 1; earlier >= row_start; --earlier) {
    const int64_t other = ids[earlier];
    if (other >= low && other <= high) return -1;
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

// Writes what follows from the buckets' starts; starts[buckets] is the end of the last. The work
// is shared out: a caller takes every `step`-th item from `first`.
MOEROUTE_SHARED void WriteTotals(const GroupArgs& args, const int32_t* starts, int32_t first,
                                 int32_t step) {
  if (args.total != nullptr && first == 0) *args.total = starts[args.buckets];
  if (args.rank_starts == nullptr) return;
  const int32_t width = args.width.value();
  for (int32_t rank = first; rank * width < args.experts; rank += step) {
    const int32_t start = starts[1 + rank * width];
    args.rank_starts[rank] = start;
    args.rank_counts[rank] = starts[1 + (rank + 1) * width] - start;
  }
}

// Records that a route of `bucket` is at `position` of the sorted, padded order.
MOEROUTE_SHARED void PlaceRoute(const GroupArgs& args, int32_t route, int32_t bucket,
                                int32_t position, int32_t live_routes) {
  if (args.total != nullptr) {
    args.sorted_routes[position] = route;
    const int32_t block = args.block_size.Floor(position);
    if (block * args.block_size.value() == position) {
      args.block_experts[block] = MappedExpert(args, args.map_after, bucket);
    }
  } else if (args.sorted_tokens != nullptr) {
    args.sorted_tokens[position] = args.columns.Floor(route);
    args.sorted_weights[position] = route < live_routes ? args.weights[route] : 0.0F;
  } else if (args.membership != nullptr) {
    args.membership[args.columns.Floor(route) * args.buckets + bucket] = 1;
  }
}

}  // namespace moeroute::kernels
