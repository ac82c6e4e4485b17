#include "kernels/rebalance/fill.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <queue>
#include <ranges>

namespace moeroute::kernels::rebalance {
namespace {

using Entry = std::pair<double, int32_t>;  // A load, and whose it is. No two are equal.

class Filling {
 public:
  Filling(Layer& layer, int32_t first_rank, int32_t ranks, std::span<const int32_t> experts)
      : layer_(layer),
        size_(layer.sizes().slots_a_rank()),
        ranks_(first_rank, first_rank + ranks),
        slots_(first_rank * size_, (first_rank + ranks) * size_),
        experts_(experts),
        wanted_(layer.sizes().experts) {}

  void Run() {
    int32_t spare = 0;
    for (const int32_t slot : slots_) spare += layer_[slot] == kEmpty;
    for (const int32_t expert : experts_) spare -= layer_.replicas(expert) == 0;
    for (; spare < 0; ++spare) layer_.Set(LeastMissed(), kEmpty);
    CountReplicas(spare);
    Pack();
    for (const int32_t slot : slots_) {
      if (layer_[slot] == kEmpty) layer_.Set(slot, LeftOverFor(slot));
    }
  }

 private:
  double Share(int32_t expert) const { return layer_.load(expert) / wanted_[expert]; }

  // The spare replica that leaves the lightest ones behind.
  int32_t LeastMissed() const {
    Entry least = {HUGE_VAL, 0};
    for (const int32_t slot : slots_) {
      const int32_t expert = layer_[slot];
      if (expert != kEmpty && layer_.replicas(expert) > 1)
        least = std::min(least, {layer_.load(expert) / (layer_.replicas(expert) - 1), slot});
    }
    return least.second;
  }

  // Each spare slot goes to the expert whose replicas are then the heaviest.
  void CountReplicas(int32_t spare) {
    std::vector<Entry> entries;
    entries.reserve(experts_.size());
    for (const int32_t expert : experts_) {
      wanted_[expert] = std::max(layer_.replicas(expert), 1);
      entries.emplace_back(Share(expert), expert);
    }
    std::priority_queue<Entry> heaviest(std::less<Entry>{}, std::move(entries));
    while (spare > 0 && !heaviest.empty()) {
      const int32_t expert = heaviest.top().second;
      heaviest.pop();
      if (wanted_[expert] >= std::ssize(ranks_)) continue;
      ++wanted_[expert];
      --spare;
      heaviest.emplace(Share(expert), expert);
    }
  }

  // Heaviest first, each to the lightest ranks that have room and lack it.
  void Pack() {
    std::vector<Entry> order;
    order.reserve(experts_.size());
    for (const int32_t expert : experts_) {
      if (wanted_[expert] > layer_.replicas(expert)) order.emplace_back(-Share(expert), expert);
    }
    std::ranges::sort(order);

    // A rank's load, and its next empty slot.
    std::priority_queue<Entry, std::vector<Entry>, std::greater<>> lightest;
    const auto offer = [&](double load, int32_t from) {
      for (int32_t slot = from; slot < (from / size_ + 1) * size_; ++slot) {
        if (layer_[slot] == kEmpty) return lightest.emplace(load, slot);
      }
    };
    for (const int32_t rank : ranks_) {
      double load = 0;
      for (int32_t slot = rank * size_; slot < (rank + 1) * size_; ++slot)
        load += layer_[slot] == kEmpty ? 0 : Share(layer_[slot]);
      offer(load, rank * size_);
    }
    std::vector<Entry> asked;
    for (const auto& [minus_share, expert] : order) {
      for (asked.clear(); layer_.replicas(expert) < wanted_[expert] && !lightest.empty();) {
        auto& [load, slot] = asked.emplace_back(lightest.top());
        lightest.pop();
        if (layer_.replicas(expert) > 0 && layer_.Holds(slot / size_, expert)) continue;
        layer_.Set(slot, expert);
        load -= minus_share;
      }
      for (const auto& [load, slot] : asked) offer(load, slot);
    }
  }

  // The lightest that its rank lacks. Ranks that have them all repeat the same ones, and stay even.
  int32_t LeftOverFor(int32_t slot) const {
    std::vector<bool> held(wanted_.size());
    for (int32_t other = slot / size_ * size_; other < (slot / size_ + 1) * size_; ++other) {
      if (layer_[other] != kEmpty) held[layer_[other]] = true;
    }
    Entry least = {HUGE_VAL, experts_[slot % size_ % experts_.size()]};
    for (const int32_t expert : experts_) {
      if (!held[expert])
        least = std::min(least, {layer_.load(expert) / (layer_.replicas(expert) + 1), expert});
    }
    return least.second;
  }

  Layer& layer_;
  const int32_t size_;  // Of a rank.
  const std::ranges::iota_view<int32_t, int32_t> ranks_;
  const std::ranges::iota_view<int32_t, int32_t> slots_;
  const std::span<const int32_t> experts_;
  std::vector<int32_t> wanted_;  // Each expert's replicas.
};

}  // namespace

void Fill(Layer& layer, int32_t first_rank, int32_t ranks, std::span<const int32_t> experts) {
  Filling(layer, first_rank, ranks, experts).Run();
}

}  // namespace moeroute::kernels::rebalance
