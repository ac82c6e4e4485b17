#include "kernels/rebalance/search.h"

#include <algorithm>
#include <numeric>

namespace moeroute::kernels::rebalance {
namespace {

constexpr int32_t kMostSlotsTried = 16;  // Of the busiest rank.
constexpr size_t kRanksTried = 8;        // The lightest, for a swap, unless none of them has one.
constexpr double kCostOfAMovedSlot = 0.25;  // To change again, where a slot's first move costs 1.

class Search {
 public:
  Search(const Layer& layer, double ceiling)
      : layer_(layer),
        ceiling_(ceiling),
        size_(layer.sizes().slots_a_rank()),
        loads_(layer.RankLoads()),
        busiest_(static_cast<int32_t>(std::ranges::max_element(loads_) - loads_.begin())),
        first_(busiest_ * size_ / layer.sizes().slots_a_node() * layer.sizes().slots_a_node()),
        end_(first_ + layer.sizes().slots_a_node()) {
    // Spread from its heaviest to its lightest.
    std::vector<std::pair<double, int32_t>> own;
    for (int32_t slot = busiest_ * size_; slot < (busiest_ + 1) * size_; ++slot)
      own.emplace_back(-layer.Share(slot), slot);
    std::ranges::sort(own);
    const int32_t count = std::min(size_, kMostSlotsTried);
    for (int32_t i = 0; i < count; ++i) tried_.push_back(own[i * size_ / count].second);
  }

  bool IsOver() const { return loads_[busiest_] > ceiling_; }

  double Excess() const {
    double sum = 0;
    for (const double load : loads_) sum += Excess(load);
    return sum;
  }

  // The changes of the best candidate so far.
  const std::vector<Layer::Change>& best() const { return best_; }

  void TrySwaps() {
    std::vector<double> shares;
    shares.reserve(tried_.size());
    for (const int32_t slot : tried_) shares.push_back(layer_.Share(slot));
    const std::vector<std::pair<double, int32_t>> others = ByLoad();
    for (size_t at = 0; at < others.size() && (at < kRanksTried || best_.empty()); ++at) {
      const int32_t rank = others[at].second;
      const double room = loads_[busiest_] - loads_[rank];
      for (int32_t slot = rank * size_; slot < (rank + 1) * size_; ++slot) {
        const double share = layer_.Share(slot);
        for (size_t i = 0; i < tried_.size(); ++i) {
          const double shift = shares[i] - share;
          if (shift * (room - shift) <= 0) continue;  // Unless it is between 0 and `room`.
          const int32_t own = tried_[i];
          const double worth =
              (Gain(busiest_, -shift) + Gain(rank, shift)) / (Cost(own) + Cost(slot));
          if (worth > worth_ && !layer_.Holds(rank, layer_[own]) &&
              !layer_.Holds(busiest_, layer_[slot]))
            Choose(worth, {{own, layer_[slot]}, {slot, layer_[own]}});
        }
      }
    }
  }

  // The gains are estimates, since a rank may hold both the expert that gains a replica and the one
  // that loses it.
  void TryRecounts() {
    std::vector<double> with_more(layer_.sizes().experts);  // The gain on the ranks that hold it.
    std::vector<double> with_fewer(with_more.size());
    std::vector<int32_t> spares;
    for (int32_t slot = first_; slot < end_; ++slot) {
      with_more[layer_[slot]] += GainAt(slot, +1);
      if (layer_.replicas(layer_[slot]) == 1) continue;
      with_fewer[layer_[slot]] += GainAt(slot, -1);
      spares.push_back(slot);
    }
    // Of the change of replicas, where the spare one's slot gets `share`.
    const auto gain = [&](int32_t spare, int32_t expert, double share) {
      return with_more[expert] + with_fewer[layer_[spare]] - GainAt(spare, -1) +
             Gain(spare / size_, share - layer_.Share(spare));
    };
    const auto consider = [&](int32_t spare, int32_t expert) {
      const int32_t rank = spare / size_;
      const double worth = gain(spare, expert, ShareWith(expert, +1)) / Cost(spare);
      if (worth > worth_ && !layer_.Holds(rank, expert)) Choose(worth, {{spare, expert}});
    };
    for (const int32_t own : tried_) {
      for (const int32_t spare : spares) consider(spare, layer_[own]);
      for (int32_t slot = first_; layer_.replicas(layer_[own]) > 1 && slot < end_; ++slot)
        consider(own, layer_[slot]);
    }
    if (!best_.empty()) return;

    // Its heaviest expert may need the lightest rank, which has no spare slot. So one of that
    // rank's takes a spare slot elsewhere.
    const int32_t hot = layer_[tried_.front()];
    const int32_t rank = ByLoad().front().second;
    if (layer_.Holds(rank, hot)) return;
    for (int32_t slot = rank * size_; slot < rank * size_ + std::ssize(tried_); ++slot) {
      for (const int32_t spare : spares) {
        const double worth = gain(spare, hot, layer_.Share(slot)) +
                             Gain(rank, ShareWith(hot, +1) - layer_.Share(slot));
        if (worth > worth_ && layer_[spare] != hot && !layer_.Holds(spare / size_, layer_[slot]))
          Choose(worth, {{spare, layer_[slot]}, {slot, hot}});
      }
    }
  }

 private:
  // The node's ranks and their loads, lightest first.
  std::vector<std::pair<double, int32_t>> ByLoad() const {
    std::vector<std::pair<double, int32_t>> ranks;
    ranks.reserve(loads_.size());
    for (int32_t rank = first_ / size_; rank < end_ / size_; ++rank)
      ranks.emplace_back(loads_[rank], rank);
    std::ranges::sort(ranks);
    return ranks;
  }

  // It grows faster than the load, so that two ranks over the ceiling gain by evening out.
  double Excess(double load) const {
    const double over = std::max(load - ceiling_, 0.0);
    return over * (ceiling_ + over);
  }
  double Gain(int32_t rank, double added) const {
    return Excess(loads_[rank]) - Excess(loads_[rank] + added);
  }
  double ShareWith(int32_t expert, int32_t more_replicas) const {
    return layer_.load(expert) / (layer_.replicas(expert) + more_replicas);
  }
  double GainAt(int32_t slot, int32_t more_replicas) const {
    return Gain(slot / size_, ShareWith(layer_[slot], more_replicas) - layer_.Share(slot));
  }
  double Cost(int32_t slot) const {
    return layer_[slot] == layer_.original(slot) ? 1 : kCostOfAMovedSlot;
  }
  void Choose(double worth, std::initializer_list<Layer::Change> changes) {
    worth_ = worth;
    best_ = changes;
  }

  const Layer& layer_;
  const double ceiling_;
  const int32_t size_;  // Of a rank.
  const std::vector<double> loads_;
  const int32_t busiest_;
  const int32_t first_;  // The slots of its node.
  const int32_t end_;
  std::vector<int32_t> tried_;  // Its own.
  std::vector<Layer::Change> best_;
  double worth_ = 0;
};

}  // namespace

double EvenLoad(const Layer& layer) {
  const std::vector<double> loads = layer.RankLoads();
  const int32_t ranks = layer.sizes().ranks / layer.sizes().nodes;
  double most = 0;
  for (auto first = loads.begin(); first != loads.end(); first += ranks)
    most = std::max(most, std::accumulate(first, first + ranks, 0.0));
  return most / ranks;
}

bool Relieve(Layer& layer, double ceiling, bool recounts) {
  Search search(layer, ceiling);
  if (!search.IsOver()) return false;
  search.TrySwaps();
  const std::vector<Layer::Change> swap = search.best();
  if (recounts) {
    search.TryRecounts();
    const size_t before = layer.changes();
    for (const auto [slot, expert] : search.best()) layer.Set(slot, expert);
    if (Search(layer, ceiling).Excess() < search.Excess()) return true;
    layer.Rewind(before);
  }
  for (const auto [slot, expert] : swap) layer.Set(slot, expert);
  return !swap.empty();
}

}  // namespace moeroute::kernels::rebalance
