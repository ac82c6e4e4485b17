#include "server/layer_load.h"

#include <absl/hash/hash.h>

#include <algorithm>
#include <functional>

#include "kernels/partition.h"
#include "kernels/pipeline.h"

namespace moeroute::server {

namespace {

using kernels::IntegersOf;
using kernels::Narrow;

bool HasNone(const RouteCounts& routes) {
  return std::ranges::all_of(routes.experts, std::logical_not());
}

void AddTo(std::vector<uint64_t>& sums, const std::vector<uint64_t>& more) {
  if (more.size() == sums.size()) std::ranges::transform(sums, more, sums.begin(), std::plus());
}

}  // namespace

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

RouteCounts Arrangement::Fold(std::span<const uint64_t> by_id) const {
  RouteCounts routes = {std::vector<uint64_t>(experts), std::vector<uint64_t>(ranks)};
  const int64_t slots = std::ssize(expert_of);
  if (slots == 0) return routes;
  const kernels::Partition runs(slots, std::max(ranks, 1));
  for (int32_t slot = 0; slot < slots; ++slot) {
    if (expert_of[slot] < 0) continue;
    const int32_t rank = runs.PartOf(slot);
    const uint64_t count = by_id[slot + (shared_per_rank ? rank : 0)];
    routes.experts[expert_of[slot]] += count;
    if (ranks > 0) routes.ranks[rank] += count;
  }
  return routes;
}

LayerLoad::LayerLoad(int64_t experts) : totals_(experts), older_{totals_}, newer_{totals_} {}

void LayerLoad::Place(const Arrangement& arrangement) {
  constexpr size_t kMostPlacements = 64;
  if (placements_.size() == kMostPlacements) placements_.clear();
  // Clients that each keep a placement of their own must not keep wiping out each other's.
  const bool is_new =
      placements_.insert(absl::HashOf(arrangement.expert_of, arrangement.ranks)).second;
  const bool differs =
      arrangement.expert_of != expert_of_ || arrangement.ranks != std::ssize(newer_.ranks);
  if (differs && (is_new || arrangement.ranks != std::ssize(newer_.ranks))) {
    for (RouteCounts* routes : {&older_, &newer_}) routes->ranks.assign(arrangement.ranks, 0);
  }
  expert_of_ = arrangement.expert_of;
}

void LayerLoad::Add(const RouteCounts& routes) {
  AddTo(totals_, routes.experts);
  AddTo(newer_.experts, routes.experts);
  AddTo(newer_.ranks, routes.ranks);
}

void LayerLoad::EndPeriod(int64_t seconds) {
  placements_.clear();
  idle_periods_ = HasNone(newer_) ? idle_periods_ + 1 : 0;
  if (idle_periods_ > 0) return;
  older_ = newer_;
  older_seconds_ = seconds;
  std::ranges::fill(newer_.experts, 0);
  std::ranges::fill(newer_.ranks, 0);
}

void LayerLoad::Describe(int64_t seconds, v1::GetActivityResponse::Layer& layer) const {
  RouteCounts recent = older_;
  AddTo(recent.experts, newer_.experts);
  AddTo(recent.ranks, newer_.ranks);
  layer.mutable_load()->Assign(totals_.begin(), totals_.end());
  layer.mutable_recent_load()->Assign(recent.experts.begin(), recent.experts.end());
  layer.mutable_recent_rank_load()->Assign(recent.ranks.begin(), recent.ranks.end());
  layer.mutable_physical_to_logical_map()->Assign(expert_of_.begin(), expert_of_.end());
  layer.set_recent_seconds(older_seconds_ + (HasNone(newer_) ? 0 : seconds));
}

}  // namespace moeroute::server
