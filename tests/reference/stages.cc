#include "tests/reference/stages.h"

#include <algorithm>
#include <numeric>

namespace moeroute::test {
namespace {

bool Within(int64_t id, int64_t count) { return id >= 0 && id < count; }

int64_t IntAt(const Tensor& tensor, int64_t row, int64_t column = 0) {
  return static_cast<int64_t>(At(tensor, row, column));
}

int64_t RankOf(const std::vector<int64_t>& starts, int64_t id) {
  return std::ranges::upper_bound(starts, id) - starts.begin() - 1;
}

// For each of `parts` equal runs of ranks, whether each token has an expert there.
Values Membership(const Routes& routes, int64_t experts, int64_t ranks, int64_t parts) {
  const std::vector<int64_t> starts = RankStarts(experts, ranks);
  Values member(routes.rows() * parts, 0);
  for (int64_t i = 0; i < std::ssize(routes.ids); ++i) {
    if (!Within(routes.ids[i], experts)) continue;
    member[i / routes.columns * parts + RankOf(starts, routes.ids[i]) / (ranks / parts)] = 1;
  }
  return member;
}

Values ColumnSums(const Values& matrix, int64_t columns) {
  Values sums(columns, 0);
  for (size_t i = 0; i < matrix.size(); ++i) sums[i % columns] += matrix[i];
  return sums;
}

struct Replica {
  int64_t slot;
  int64_t rank;
  int64_t routes;
};

// One route at a time, each to the rank that has the fewest.
void Pour(int64_t routes, bool from_last, std::vector<Replica>& replicas, Values& loads) {
  std::vector<Replica> kept;
  for (const Replica& replica : replicas) {
    loads[replica.rank] -= static_cast<double>(replica.routes);
    if (std::ranges::count(kept, replica.rank, &Replica::rank) == 0)
      kept.push_back({replica.slot, replica.rank, 0});
  }
  if (from_last) std::ranges::reverse(kept);
  for (; routes > 0; --routes) {
    Replica& least =
        *std::ranges::min_element(kept, {}, [&](const Replica& one) { return loads[one.rank]; });
    ++least.routes;
    ++loads[least.rank];
  }
  if (from_last) std::ranges::reverse(kept);
  replicas = kept;
}

void MapToLeastLoaded(const MapExperts& op, Routes& routes) {
  const Tensor& map = op.logical_to_physical_map;
  const std::vector<int64_t> starts = RankStarts(op.num_physical_experts, op.ep_size);
  const Values counts = CountByExpert(routes, map.rows());
  std::map<int64_t, std::vector<Replica>> replicas;
  Values loads(op.ep_size, 0);
  for (int64_t e = 0; e < map.rows(); ++e) {
    const int64_t count = IntAt(op.logical_replica_count, e);
    for (int64_t i = 0; i < count; ++i) {
      const int64_t slot = IntAt(map, e, i);
      const Replica& added = replicas[e].emplace_back(
          slot, RankOf(starts, slot), (static_cast<int64_t>(counts[e]) + i) / count);
      loads[added.rank] += static_cast<double>(added.routes);
    }
  }
  for (int pass = 0; pass < 4; ++pass) {
    for (auto& [e, own] : replicas)
      Pour(static_cast<int64_t>(counts[e]), pass % 2 == 1, own, loads);
  }
  for (int64_t& id : routes.ids) {
    const auto own = replicas.find(id);
    id = -1;
    if (own == replicas.end()) continue;
    Replica& next =
        *std::ranges::find_if(own->second, [](const Replica& one) { return one.routes > 0; });
    --next.routes;
    id = next.slot;
  }
}

}  // namespace

std::vector<int64_t> RankStarts(int64_t experts, int64_t ranks) {
  std::vector<int64_t> starts = {0};
  for (int64_t rank = 0; rank < ranks; ++rank)
    starts.push_back(starts.back() + experts / ranks + (rank < experts % ranks ? 1 : 0));
  return starts;
}

void MapToPhysical(const MapExperts& op, Routes& routes) {
  if (op.replica_choice == ReplicaChoice::kLeastLoaded) return MapToLeastLoaded(op, routes);
  const Tensor& map = op.logical_to_physical_map;
  for (int64_t i = 0; i < std::ssize(routes.ids); ++i) {
    int64_t& id = routes.ids[i];
    const int64_t hash = i / routes.columns * 2654435769 % (int64_t{1} << 32);
    id = Within(id, map.rows())
             ? IntAt(map, id, hash % std::max<int64_t>(IntAt(op.logical_replica_count, id), 1))
             : -1;
  }
}

Values CountByExpert(const Routes& routes, int64_t experts) {
  Values counts(experts, 0);
  for (const int64_t id : routes.ids) {
    if (Within(id, experts)) ++counts[id];
  }
  return counts;
}

int64_t AppendShared(const AppendSharedExperts& op, Routes& routes) {
  const std::vector<int64_t> starts =
      RankStarts(op.num_experts, op.shared_per_rank ? op.ep_size : 1);
  const Routes routed = routes;
  routes.columns += op.num_shared_experts;
  routes.ids.clear();
  routes.weights.clear();
  for (int64_t row = 0; row < routed.rows(); ++row) {
    for (int64_t i = row * routed.columns; i < (row + 1) * routed.columns; ++i) {
      const int64_t id = routed.ids[i];
      const int64_t moved = op.shared_per_rank ? id + RankOf(starts, id) : id;
      routes.ids.push_back(Within(id, op.num_experts) ? moved : -1);
      routes.weights.push_back(routed.weights[i]);
    }
    for (int64_t n = 0; n < op.num_shared_experts; ++n) {
      const int64_t id =
          op.shared_per_rank ? starts[op.ep_rank + 1] + op.ep_rank : op.num_experts + n;
      routes.ids.push_back(routes.live[row] && !routes.padding[row] ? id : -1);
      routes.weights.push_back(routed.shared_weights.contains(row)
                                   ? routed.shared_weights.at(row)[n]
                               : routes.live[row] ? op.shared_weight
                                                  : 0);
    }
  }
  return op.num_experts + (op.shared_per_rank ? op.ep_size : op.num_shared_experts);
}

void AddLayout(const Routes& routes, int64_t experts, int64_t ranks, Results& results) {
  results["is_token_in_rank"] = Membership(routes, experts, ranks, ranks);
  results["num_tokens_per_rank"] = ColumnSums(results["is_token_in_rank"], ranks);
  results["num_tokens_per_expert"] = CountByExpert(routes, experts);
  if (ranks <= 8) return;
  results["num_tokens_per_rdma_rank"] =
      ColumnSums(Membership(routes, experts, ranks, ranks / 8), ranks / 8);
}

void AddPlan(const Routes& routes, int64_t ranks, int64_t per_rank, const std::string& weights_name,
             Results& results) {
  const int64_t experts = ranks * per_rank;
  std::vector<int64_t> order(routes.ids.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(
      order, {}, [&](int64_t i) { return std::clamp<int64_t>(routes.ids[i], -1, experts); });
  Values& tokens = results["expand_idx"];
  Values& weights = results[weights_name];
  for (const int64_t i : order) {
    const int64_t token = i / routes.columns;
    tokens.push_back(static_cast<double>(token));
    weights.push_back(routes.weights[i]);
  }
  const Values counts = results["counts"] = CountByExpert(routes, experts);
  auto start =
      static_cast<double>(std::ranges::count_if(routes.ids, [](int64_t id) { return id < 0; }));
  for (auto first = counts.begin(); first != counts.end(); first += per_rank) {
    results["segment_start"].push_back(start);
    start += results["routed_per_rank"].emplace_back(std::accumulate(first, first + per_rank, 0.0));
  }
}

void AddAlignment(const Routes& routes, const AlignBlockSize& op, Results& results) {
  const int64_t count = std::ssize(routes.ids);
  const auto mapped = [&](int64_t id, bool now) {
    if (!now || !op.expert_map.given() || !Within(id, op.num_experts)) return id;
    const int64_t local = IntAt(op.expert_map, id);
    return Within(local, op.num_experts) ? local : -1;
  };
  std::map<int64_t, Values> lists;
  for (int64_t i = 0; i < count; ++i) {
    const int64_t id = mapped(routes.ids[i], !op.map_after);
    if (Within(id, op.num_experts)) lists[id].push_back(static_cast<double>(i));
  }
  const auto sentinel = static_cast<double>(count);
  Values& sorted = results["sorted_token_ids"];
  Values& blocks = results["experts_ids"];
  for (const auto& [id, list] : lists) {
    sorted.insert(sorted.end(), list.begin(), list.end());
    while (sorted.size() % op.block_size != 0) sorted.push_back(sentinel);
    blocks.resize(sorted.size() / op.block_size, static_cast<double>(mapped(id, op.map_after)));
  }
  results["num_tokens_post_pad"] = {static_cast<double>(sorted.size())};
  const int64_t capacity = count + std::min(count, op.num_experts) * (op.block_size - 1);
  sorted.resize(std::max(capacity, op.out.sorted_token_ids.size()), sentinel);
  blocks.resize(std::max((capacity + op.block_size - 1) / op.block_size, op.out.experts_ids.size()),
                -1);
}

}  // namespace moeroute::test
