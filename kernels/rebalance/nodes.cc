#include "kernels/rebalance/nodes.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "kernels/rebalance/fill.h"

namespace moeroute::kernels::rebalance {
namespace {

class Homes {
 public:
  explicit Homes(const Layer& layer)
      : sizes_(layer.sizes()),
        group_size_(sizes_.experts / sizes_.groups),
        loads_(sizes_.groups),
        homes_(sizes_.groups, -1) {
    for (int32_t expert = 0; expert < sizes_.experts; ++expert)
      loads_[expert / group_size_] += layer.load(expert);
    KeepMost(layer);
    PlaceTheRest();
  }

  // False if no exchange gains so much.
  bool Exchange(double least_gain) {
    std::vector<double> nodes(sizes_.nodes);
    for (int32_t node = 0; node < sizes_.nodes; ++node) nodes[node] = LoadOf(node);
    const auto busiest = std::ranges::max_element(nodes) - nodes.begin();
    double best = nodes[busiest] * (1 - least_gain);
    std::pair chosen = {0, 0};
    for (int32_t out = 0; out < sizes_.groups; ++out) {
      for (int32_t in = 0; homes_[out] == busiest && in < sizes_.groups; ++in) {
        const double shift = loads_[out] - loads_[in];
        const double after = std::max(nodes[busiest] - shift, nodes[homes_[in]] + shift);
        if (after < best) std::tie(best, chosen) = std::pair(after, std::pair(out, in));
      }
    }
    std::swap(homes_[chosen.first], homes_[chosen.second]);
    return chosen.first != chosen.second;
  }

  std::vector<int32_t> ExpertsOf(int32_t node) const {
    std::vector<int32_t> experts;
    experts.reserve(sizes_.experts / sizes_.nodes);
    for (int32_t group = 0; group < sizes_.groups; ++group) {
      for (int32_t i = 0; homes_[group] == node && i < group_size_; ++i)
        experts.push_back(group * group_size_ + i);
    }
    return experts;
  }

  int32_t Of(int32_t expert) const { return homes_[expert / group_size_]; }

 private:
  bool HasRoom(int32_t node) const {
    return std::ranges::count(homes_, node) < sizes_.groups / sizes_.nodes;
  }

  double LoadOf(int32_t node) const {
    double load = 0;
    for (int32_t group = 0; group < sizes_.groups; ++group)
      load += homes_[group] == node ? loads_[group] : 0;
    return load;
  }

  void KeepMost(const Layer& layer) {
    // By group and node. A hot expert's replicas must not outweigh a whole group.
    std::vector<int32_t> present(size_t{1} * sizes_.groups * sizes_.nodes);
    std::vector<int32_t> last_node(sizes_.experts, -1);
    for (int32_t slot = 0; slot < sizes_.slots; ++slot) {
      if (layer[slot] == kEmpty) continue;
      const int32_t node = slot / sizes_.slots_a_node();
      if (std::exchange(last_node[layer[slot]], node) != node)
        ++present[layer[slot] / group_size_ * sizes_.nodes + node];
    }
    for (auto most = std::ranges::max_element(present); *most > 0;
         most = std::ranges::max_element(present)) {
      const auto [group, node] = std::div(static_cast<int>(most - present.begin()), sizes_.nodes);
      if (homes_[group] < 0 && HasRoom(node)) homes_[group] = node;
      *most = 0;
    }
  }

  // Heaviest first, each to the lightest node that has room.
  void PlaceTheRest() {
    std::vector<int32_t> order(sizes_.groups);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, std::greater(), [&](int32_t group) { return loads_[group]; });
    for (const int32_t group : order) {
      if (homes_[group] >= 0) continue;
      std::pair lightest = {HUGE_VAL, 0};
      for (int32_t node = 0; node < sizes_.nodes; ++node) {
        if (HasRoom(node)) lightest = std::min(lightest, {LoadOf(node), node});
      }
      homes_[group] = lightest.second;
    }
  }

  const Sizes sizes_;
  const int32_t group_size_;
  std::vector<double> loads_;   // By group.
  std::vector<int32_t> homes_;  // Each group's node.
};

// Empties the slots of other nodes' experts, and those of repeated ones that could have another.
void Evict(Layer& layer, const Homes& homes) {
  const Sizes& sizes = layer.sizes();
  const int32_t size = sizes.slots_a_rank();
  std::vector<int32_t> last_holder(sizes.experts, -1);
  std::vector<int32_t> repeats;
  for (int32_t first = 0; first < sizes.slots; first += size) {
    int32_t lacking = sizes.experts / sizes.nodes;
    repeats.clear();
    for (int32_t slot = first; slot < first + size; ++slot) {
      if (layer[slot] == kEmpty) continue;
      if (homes.Of(layer[slot]) != first / sizes.slots_a_node()) {
        layer.Set(slot, kEmpty);
      } else if (std::exchange(last_holder[layer[slot]], first) == first) {
        repeats.push_back(slot);
      } else {
        --lacking;
      }
    }
    for (const int32_t slot : repeats) {
      if (lacking-- > 0) layer.Set(slot, kEmpty);
    }
  }
}

}  // namespace

void SettleNodes(Layer& layer, double least_gain) {
  const Sizes& sizes = layer.sizes();
  Homes homes(layer);
  for (int32_t turn = 0; turn < sizes.groups && homes.Exchange(least_gain);) ++turn;
  Evict(layer, homes);
  const int32_t ranks = sizes.ranks / sizes.nodes;
  for (int32_t node = 0; node < sizes.nodes; ++node)
    Fill(layer, node * ranks, ranks, homes.ExpertsOf(node));
}

}  // namespace moeroute::kernels::rebalance
