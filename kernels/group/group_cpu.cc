#include "kernels/group/group_cpu.h"

#include <absl/container/fixed_array.h>

#include <algorithm>
#include <cstddef>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/group/group_cpu.cc"
#include <hwy/foreach_target.h>
// These must follow foreach_target.h.
#include <hwy/contrib/algo/copy-inl.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace moeroute::kernels::HWY_NAMESPACE {

void GroupRoutes(const GroupArgs& shared_args, int32_t* HWY_RESTRICT ids,
                 int16_t* HWY_RESTRICT buckets) {
  const GroupArgs args = shared_args;  // A local copy cannot alias the outputs.
  const int32_t live_routes = LiveRoutes(args);
  // Each id is read once: what was counted is what is placed, even if the input changes meanwhile.
  absl::FixedArray<int32_t, 1024> cursors(args.buckets + 1, 0);
  for (int32_t route = 0; route < args.routes; ++route) {
    ids[route] = route < live_routes ? NarrowId(args, args.ids[route]) : -1;
    const int32_t bucket = BucketOf(args, args.map, ids, route);
    buckets[route] = static_cast<int16_t>(bucket);
    if (bucket >= 0) ++cursors[bucket];
  }

  int32_t end = 0;
  for (int32_t bucket = 0; bucket < args.buckets; ++bucket) {
    const int32_t count = std::exchange(cursors[bucket], end);
    WriteCount(args, bucket, count);
    WriteEnd(args, bucket, end + count);
    end += args.block_size.Ceil(count) * args.block_size.value();
  }
  cursors[args.buckets] = end;
  WriteTotals(args, cursors.data(), 0, 1);

  // At decode sizes nearly all of alignment's work is this padding.
  const hwy::HWY_NAMESPACE::ScalableTag<int32_t> ints;
  hwy::HWY_NAMESPACE::Fill(ints, SortedPadding(args), args.sorted_capacity, args.sorted);
  hwy::HWY_NAMESPACE::Fill(ints, -1, args.block_capacity, args.block_experts);
  if (args.positions != nullptr) std::fill_n(args.positions, args.routes, -1);
  if (args.membership != nullptr) {
    std::fill_n(args.membership, ptrdiff_t{args.rows} * args.buckets, 0);
  }
  for (int32_t route = 0; route < args.routes; ++route) {
    const int32_t bucket = buckets[route];
    if (bucket >= 0)
      PlaceRoute(args, args.map, route, bucket, cursors[bucket]++, live_routes,
                 [](const void*, int32_t) { return true; });
  }
}

}  // namespace moeroute::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace moeroute::kernels {

HWY_EXPORT(GroupRoutes);

void GroupOnCpu(const GroupArgs& args, int32_t* ids, int16_t* buckets) {
  HWY_DYNAMIC_DISPATCH(GroupRoutes)(args, ids, buckets);
}

}  // namespace moeroute::kernels
#endif
