#include "server/recent_load.h"

#include <algorithm>
#include <functional>

#include "kernels/partition.h"
#include "kernels/pipeline.h"

namespace moeroute::server {

using kernels::IntegersOf;
using kernels::Narrow;

Arrangement Arrangement::Of(const Route& route) {
  const Tensor& map = route.logical_to_physical_map;
  const int32_t experts = Narrow(route.config.num_experts);
  const int32_t slots = map.given() ? Narrow(route.num_physical_experts) : experts;
  const int32_t ranks = route.ep_size > 0 && route.ep_size <= slots ? Narrow(route.ep_size) : 0;
  Arrangement made = {std::vector<int32_t>(slots, -1), experts, ranks, route.shared_per_rank};
  const auto place = [&](int32_t slot, int32_t expert) {
    if (slot >= 0) made.expert_of[slot] = expert;
  };
  for (int32_t expert = 0; expert < experts; ++expert) {
    if (!map.given()) {
      place(expert, expert);
      continue;
    }
    const int64_t replicas =
        std::clamp<int64_t>(IntegersOf(route.logical_replica_count)[expert], 1, map.columns());
    for (int64_t replica = 0; replica < replicas; ++replica)
      place(IntegersOf(map).Below(slots, expert * map.columns() + replica), expert);
  }
  return made;
}

void RecentLoad::Advance(std::span<const uint64_t> totals) {
  totals_.resize(totals.size());
  const int64_t slots = std::ssize(arrangement_.expert_of);
  if (slots == 0) return;
  const kernels::Partition ranks(slots, std::max(arrangement_.ranks, 1));
  for (int32_t slot = 0; slot < slots; ++slot) {
    const int32_t rank = ranks.PartOf(slot);
    const int32_t id = slot + (arrangement_.shared_per_rank ? rank : 0);
    const uint64_t routes = totals[id] - totals_[id];
    totals_[id] = totals[id];
    if (arrangement_.expert_of[slot] < 0) continue;
    newer_.experts[arrangement_.expert_of[slot]] += routes;
    if (arrangement_.ranks > 0) newer_.ranks[rank] += routes;
  }
}

void RecentLoad::Rearrange(Arrangement arrangement) {
  for (Counts* counts : {&older_, &newer_}) {
    if (arrangement.experts != arrangement_.experts) counts->experts.assign(arrangement.experts, 0);
    counts->ranks.assign(arrangement.ranks, 0);
  }
  arrangement_ = std::move(arrangement);
}

void RecentLoad::EndPeriod() {
  if (std::ranges::all_of(newer_.experts, std::logical_not())) return;
  older_ = newer_;
  std::ranges::fill(newer_.experts, 0);
  std::ranges::fill(newer_.ranks, 0);
}

void RecentLoad::Describe(v1::GetActivityResponse::Layer& layer) const {
  for (int32_t expert = 0; expert < arrangement_.experts; ++expert)
    layer.add_recent_load(older_.experts[expert] + newer_.experts[expert]);
  for (int32_t rank = 0; rank < arrangement_.ranks; ++rank)
    layer.add_recent_rank_load(older_.ranks[rank] + newer_.ranks[rank]);
  layer.mutable_physical_to_logical_map()->Assign(arrangement_.expert_of.begin(),
                                                  arrangement_.expert_of.end());
}

}  // namespace moeroute::server
