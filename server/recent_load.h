#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/route/route.h"
#include "proto/routing.pb.h"

namespace moeroute::server {

// What a route's counted ids stand for.
struct Arrangement {
  // For a valid route whose constants are in host memory.
  static Arrangement Of(const Route& route);
  bool operator==(const Arrangement&) const = default;

  std::vector<int32_t> expert_of;  // Each slot's logical expert, or -1.
  int32_t experts = 0;
  int32_t ranks = 0;  // Each has a run of the slots. 0 if the route does not tell.
  bool shared_per_rank = false;
};

// Turns a layer's totals by id into its load by logical expert and by rank, in the present period
// and the last one that had routes.
class RecentLoad {
 public:
  const Arrangement& arrangement() const { return arrangement_; }

  // Counts what the totals have gained.
  void Advance(std::span<const uint64_t> totals);
  // For later routes. The ranks' load begins anew, so that it shows the new placement's.
  void Rearrange(Arrangement arrangement);
  void EndPeriod();

  void Describe(v1::GetActivityResponse::Layer& layer) const;

 private:
  struct Counts {
    std::vector<uint64_t> experts;
    std::vector<uint64_t> ranks;
  };

  Arrangement arrangement_;
  std::vector<uint64_t> totals_;
  Counts older_;
  Counts newer_;
};

}  // namespace moeroute::server
