#include "tests/reference/placement.h"

#include <algorithm>
#include <numeric>
#include <set>

namespace moeroute::test {
namespace {

// The experts of some slots of a layer, of those that the map has.
std::multiset<int64_t> ExpertsIn(const Tensor& map, int64_t layer, int64_t part, int64_t size) {
  std::multiset<int64_t> experts;
  for (int64_t slot = part * size; map.given() && slot < (part + 1) * size; ++slot) {
    if (slot < map.columns()) experts.insert(static_cast<int64_t>(At(map, layer, slot)));
  }
  return experts;
}

int64_t Distinct(const std::multiset<int64_t>& experts, int64_t per = 1) {
  std::set<int64_t> kinds;
  for (const int64_t expert : experts) kinds.insert(expert / per);
  return std::ssize(kinds);
}

}  // namespace

Results Describe(const Rebalance& op, const Tensor& slots) {
  const int64_t experts = op.load.columns();
  const int64_t size = op.num_physical_experts / op.ep_size;
  Values listed;
  Values counts;
  Values balance;
  Values moves;
  for (int64_t layer = 0; layer < slots.rows(); ++layer) {
    std::vector<Values> slots_of(experts);
    for (int64_t slot = 0; slot < slots.columns(); ++slot)
      slots_of.at(static_cast<size_t>(At(slots, layer, slot))).push_back(static_cast<double>(slot));
    for (Values own : slots_of) {
      counts.push_back(static_cast<double>(own.size()));
      own.resize(slots.columns() - experts + 1, -1);
      listed.insert(listed.end(), own.begin(), own.end());
    }
    Values ranks(op.ep_size);
    moves.push_back(0);
    for (int64_t rank = 0; rank < op.ep_size; ++rank) {
      const std::multiset<int64_t> had = ExpertsIn(op.current, layer, rank, size);
      for (const int64_t expert : ExpertsIn(slots, layer, rank, size)) {
        ranks[rank] += At(op.load, layer, expert) / static_cast<double>(slots_of[expert].size());
        moves.back() += had.contains(expert) ? 0 : 1;
      }
    }
    const double mean = std::reduce(ranks.begin(), ranks.end()) / static_cast<double>(op.ep_size);
    balance.push_back(mean == 0 ? 1 : mean / std::ranges::max(ranks));
  }
  return {{"physical_to_logical_map", ValuesOf(slots)},
          {"logical_to_physical_map", listed},
          {"logical_replica_count", counts},
          {"balance", balance},
          {"moves", moves}};
}

std::string BrokenRule(const Rebalance& op, const Tensor& slots) {
  const int64_t experts = op.load.columns();
  const int64_t size = op.num_physical_experts / op.ep_size;
  const Values moves = Describe(op, slots)["moves"];
  if (op.max_moves >= 0 &&
      std::reduce(moves.begin(), moves.end()) > static_cast<double>(op.max_moves))
    return "too many moves";
  for (int64_t layer = 0; layer < slots.rows(); ++layer) {
    if (Distinct(ExpertsIn(slots, layer, 0, slots.columns())) != experts)
      return "an expert has no replica";
    for (int64_t slot = 0; op.current.given() && slot < op.current.columns(); ++slot) {
      const auto old = static_cast<int64_t>(At(op.current, layer, slot));
      if (ExpertsIn(slots, layer, slot / size, size).count(old) == 1 &&
          ExpertsIn(op.current, layer, slot / size, size).count(old) == 1 &&
          At(slots, layer, slot) != At(op.current, layer, slot))
        return "an expert has changed slots within its rank";
    }
    if (op.max_moves >= 0) continue;
    for (int64_t node = 0; node < op.num_nodes; ++node) {
      if (Distinct(ExpertsIn(slots, layer, node, slots.columns() / op.num_nodes),
                   experts / op.num_expert_group) != op.num_expert_group / op.num_nodes)
        return "a node does not have its share of whole groups";
    }
    for (int64_t rank = 0; rank < op.ep_size; ++rank) {
      if (Distinct(ExpertsIn(slots, layer, rank, size)) != std::min(size, experts / op.num_nodes))
        return "a rank has a second replica that it could do without";
    }
  }
  return "";
}

}  // namespace moeroute::test
