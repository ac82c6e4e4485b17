#include "kernels/rebalance/afresh.h"

#include <algorithm>
#include <numeric>
#include <tuple>

#include "kernels/rebalance/fill.h"
#include "kernels/rebalance/search.h"

namespace moeroute::kernels::rebalance {
namespace {

constexpr double kAimAfresh = 0.995;

// Fills the empty slots of each node of `layer` with the experts that it has in `homes`.
void FillNodes(Layer& layer, const Layer& homes) {
  const Sizes& sizes = layer.sizes();
  const int32_t ranks = sizes.ranks / sizes.nodes;
  for (int32_t node = 0; node < sizes.nodes; ++node) {
    const auto own =
        homes.slots().subspan(size_t{1} * node * sizes.slots_a_node(), sizes.slots_a_node());
    std::vector<int32_t> experts(own.begin(), own.end());
    std::ranges::sort(experts);
    experts.erase(std::ranges::unique(experts).begin(), experts.end());
    Fill(layer, node * ranks, ranks, experts);
  }
}

}  // namespace

void Polish(Layer& layer) {
  const double ceiling = EvenLoad(layer) / kAimAfresh;
  for (int step = 0; step < kMostSteps && Relieve(layer, ceiling, /*recounts=*/false);) ++step;
}

Layer Afresh(const Layer& layer, std::span<const int32_t> empty) {
  Layer fresh(layer.sizes(), layer.loads(), empty);
  FillNodes(fresh, layer);
  Polish(fresh);
  return fresh;
}

void TakeReplicaCounts(Layer& layer, const Layer& fresh) {
  const std::vector<double> loads = layer.RankLoads();
  const int32_t size = layer.sizes().slots_a_rank();
  std::vector<int32_t> slots(layer.sizes().slots);
  std::iota(slots.begin(), slots.end(), 0);
  std::ranges::stable_sort(slots, {}, [&](int32_t slot) { return -loads[slot / size]; });
  for (const int32_t slot : slots) {
    if (layer.replicas(layer[slot]) > fresh.replicas(layer[slot])) layer.Set(slot, kEmpty);
  }
  FillNodes(layer, fresh);
}

void TakeRanks(Layer& layer, const Layer& fresh) {
  const Sizes& sizes = layer.sizes();
  const int32_t size = sizes.slots_a_rank();
  const int32_t ranks_a_node = sizes.ranks / sizes.nodes;
  std::vector<std::vector<int32_t>> holders(sizes.experts);
  for (int32_t slot = 0; slot < sizes.slots; ++slot) {
    if (layer.original(slot) != kEmpty) holders[layer.original(slot)].push_back(slot / size);
  }
  // How many experts a rank of `fresh` has in common with an old one of its node, negated.
  std::vector<std::tuple<int32_t, int32_t, int32_t>> pairs;
  for (int32_t rank = 0; rank < sizes.ranks; ++rank) {
    std::vector<int32_t> common(sizes.ranks);
    for (const int32_t expert : fresh.slots().subspan(size_t{1} * rank * size, size)) {
      for (const int32_t old : holders[expert]) ++common[old];
    }
    const int32_t first = rank / ranks_a_node * ranks_a_node;
    for (int32_t old = first; old < first + ranks_a_node; ++old) {
      if (common[old] > 0) pairs.emplace_back(-common[old], rank, old);
    }
  }
  std::ranges::sort(pairs);
  std::vector<bool> is_placed(sizes.ranks);
  std::vector<int32_t> slots(sizes.slots, kEmpty);
  const auto place = [&](int32_t rank, int32_t old) {
    if (is_placed[rank] || slots[size_t{1} * old * size] != kEmpty) return;
    is_placed[rank] = true;
    for (int32_t i = 0; i < size; ++i) slots[old * size + i] = fresh[rank * size + i];
  };
  for (const auto& [common, rank, old] : pairs) place(rank, old);
  // Each node has as many free ranks as it has left to place, so this keeps them in their nodes.
  for (int32_t rank = 0, old = 0; rank < sizes.ranks; ++rank) {
    while (!is_placed[rank]) place(rank, old++);
  }
  layer.SetAll(slots);
}

}  // namespace moeroute::kernels::rebalance
