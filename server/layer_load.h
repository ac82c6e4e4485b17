#pragma once

#include <absl/container/flat_hash_set.h>

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/route/route.h"
#include "proto/routing.pb.h"

namespace moeroute::server {

// Routes, by logical expert and by rank.
struct RouteCounts {
  std::vector<uint64_t> experts;
  std::vector<uint64_t> ranks;
};

// What a route's counted ids stand for.
struct Arrangement {
  // For a valid route whose constants are in host memory.
  static Arrangement Of(const Route& route);
  bool operator==(const Arrangement&) const = default;

  RouteCounts Fold(std::span<const uint64_t> by_id) const;

  std::vector<int32_t> expert_of;  // Each slot's logical expert, or -1.
  int32_t experts = 0;
  int32_t ranks = 0;  // Each has a run of the slots. 0 if the route does not tell.
  bool shared_per_rank = false;
};

// A layer's load: in all, and in the present period and the last one that had routes.
class LayerLoad {
 public:
  explicit LayerLoad(int64_t experts);

  // Tells of a client's placement. With a new one the ranks' load begins anew, to show its effect.
  void Place(const Arrangement& arrangement);
  void Add(const RouteCounts& routes);
  void EndPeriod(int64_t seconds);
  int idle_periods() const { return idle_periods_; }

  // `seconds` of the present period have passed.
  void Describe(int64_t seconds, v1::GetActivityResponse::Layer& layer) const;

 private:
  std::vector<int32_t> expert_of_;          // The latest placement.
  absl::flat_hash_set<size_t> placements_;  // The hashes of this period's.
  std::vector<uint64_t> totals_;
  RouteCounts older_;
  RouteCounts newer_;
  int64_t older_seconds_ = 0;
  int idle_periods_ = 0;
};

}  // namespace moeroute::server
