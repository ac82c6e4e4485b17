#include "kernels/spread/spread_cpu.h"

#include <span>
#include <vector>

namespace moeroute::kernels {
namespace {

struct Replica {
  int32_t slot;
  int32_t rank;
  int32_t share;
};

struct Expert {
  int32_t routes = 0;
  std::span<Replica> replicas;  // One for each of its ranks.
};

// `replicas` must have room, so that none moves.
void ShareEvenly(const SpreadArgs& args, std::span<Expert> experts, std::vector<Replica>& replicas,
                 std::span<int32_t> loads) {
  std::vector<size_t> ends(args.rank_count);  // By rank: where its latest replica ends.
  int32_t room = args.slots;
  for (int32_t id = 0; id < args.experts; ++id) {
    const int32_t count = ReplicasOf(args, id);
    if (count > 1) room -= count;
    if (count > 1 && room < 0) continue;
    const size_t first = replicas.size();
    for (int32_t i = 0; i < count; ++i) {
      const int32_t slot = SlotOf(args, id, i);
      if (count == 1 && slot < 0) break;
      const int32_t rank = RankOfSlot(args, slot);
      if (ends[rank] <= first) {
        replicas.push_back({slot, rank, 0});
        ends[rank] = replicas.size();
      }
      const int32_t share = (experts[id].routes + i) / count;
      replicas[ends[rank] - 1].share += share;
      loads[rank] += share;
    }
    experts[id].replicas = std::span(replicas).subspan(first);
  }
}

void TakeTurn(const Expert& expert, int pass, std::span<int32_t> loads) {
  for (const Replica& replica : expert.replicas) loads[replica.rank] -= replica.share;
  int32_t sum = 0;
  int32_t ranks = 0;
  const auto is_low = [&](const Replica& one) { return IsLow(loads[one.rank], sum, ranks); };
  for (;;) {
    int32_t low = 0;
    int32_t total = expert.routes;
    for (const Replica& replica : expert.replicas) {
      low += is_low(replica) ? 1 : 0;
      total += is_low(replica) ? loads[replica.rank] : 0;
    }
    if (low == ranks) break;
    sum = total;
    ranks = low;
  }
  int32_t place = 0;
  for (Replica& replica : expert.replicas) {
    int32_t& load = loads[replica.rank];
    replica.share = is_low(replica) ? LevelAt(place++, sum, ranks, pass) - load : 0;
    load += replica.share;
  }
}

}  // namespace

void SpreadOnCpu(const SpreadArgs& args) {
  std::vector<Expert> experts(args.experts);
  for (int32_t route = 0; route < args.routes; ++route) {
    if (const int32_t id = ExpertOfRoute(args, route); id >= 0) ++experts[id].routes;
  }
  std::vector<int32_t> loads(args.rank_count);
  std::vector<Replica> replicas;
  replicas.reserve(args.experts + args.slots);
  ShareEvenly(args, experts, replicas, loads);
  for (int pass = 0; pass < kSpreadPasses; ++pass) {
    for (const Expert& expert : experts) {
      if (expert.replicas.size() > 1) TakeTurn(expert, pass, loads);
    }
  }
  for (int32_t route = 0; route < args.routes; ++route) {
    const int32_t id = ExpertOfRoute(args, route);
    if (id < 0) continue;
    std::span<Replica>& left = experts[id].replicas;
    while (left.size() > 1 && left.front().share-- == 0) left = left.subspan(1);
    SendRoute(args, route, left.empty() ? -1 : left.front().slot);
  }
}

}  // namespace moeroute::kernels
