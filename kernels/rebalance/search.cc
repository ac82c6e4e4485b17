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
        shares_(layer.Shares()),
        loads_(layer.RankLoads(shares_)),
        busiest_(static_cast<int32_t>(std::ranges::max_element(loads_) - loads_.begin())),
        first_(busiest_ * size_ / layer.sizes().slots_a_node() * layer.sizes().slots_a_node()),
        end_(first_ + layer.sizes().slots_a_node()) {
    // Spread from its heaviest to its lightest.
    std::vector<std::pair<double, int32_t>> own;
    for (int32_t slot = busiest_ * size_; slot < (busiest_ + 1) * size_; ++slot)
      own.emplace_back(-shares_[slot], slot);
    std::ranges::sort(own);
    const int32_t count = std::min(size_, kMostSlotsTried);
    for (int32_t i = 0; i < count; ++i) tried_.push_back(own[i * size_ / count].second);
  }

  bool IsOver() const { return loads_[busiest_] > ceiling_; }

  // Whether the layer has less excess than it had when this began.
  bool HasGained() const {
    const std::vector<double> now = layer_.RankLoads();
    double gain = 0;
    for (size_t rank = 0; rank < now.size(); ++rank)
      gain += Excess(loads_[rank]) - Excess(now[rank]);
    return gain > 0;
  }

  // The changes of the best candidate so far.
  const std::vector<Layer::Change>& best() const { return best_; }

  void TrySwaps() {
    std::vector<double> shares;
    shares.reserve(tried_.size());
    for (const int32_t slot : tried_) shares.push_back(shares_[slot]);
    const std::vector<std::pair<double, int32_t>> others = ByLoad();
    for (size_t at = 0; at < others.size() && (at < kRanksTried || best_.empty()); ++at) {
      const int32_t rank = others[at].second;
      const double room = loads_[busiest_] - loads_[rank];
      for (int32_t slot = rank * size_; slot < (rank + 1) * size_; ++slot) {
        const double share = shares_[slot];
        for (size_t i = 0; i < tried_.size(); ++i) {
          const double shift = shares[i] - share;
          if (shift * (room - shift) <= 0) continue;  // Unless it is between 0 and `room`.
          const int32_t own = tried_[i];
          const double gain = Gain(busiest_, -shift) + Gain(rank, shift);
          const double cost = Cost(own) + Cost(slot);
          if (gain > worth_ * cost && !layer_.Holds(rank, layer_[own]) &&
              !layer_.Holds(busiest_, layer_[slot]))
            Choose(gain / cost, {{own, layer_[slot]}, {slot, layer_[own]}});
        }
      }
    }
  }

  // The gains are estimates, since a rank may hold both the expert that gains a replica and the one
  // that loses it.
  void TryRecounts() {
    struct Expert {
      double share_with_more = 0;
      double with_more = 0;  // The gain on the ranks that hold it.
      double with_fewer = 0;
    };
    struct Spare {
      int32_t slot;
      double rest;  // Its rank's load without it.
      double gain;  // Of emptying it, but for its rank's excess afterwards.
    };
    std::vector<Expert> experts(layer_.sizes().experts);
    std::vector<Spare> spares;
    for (int32_t slot = first_, rank = first_ / size_; slot < end_;
         rank += ++slot == (rank + 1) * size_) {
      Expert& expert = experts[layer_[slot]];
      expert.share_with_more = ShareWith(layer_[slot], +1);
      expert.with_more += Gain(rank, expert.share_with_more - shares_[slot]);
      if (layer_.replicas(layer_[slot]) == 1) continue;
      const double here = Gain(rank, ShareWith(layer_[slot], -1) - shares_[slot]);
      expert.with_fewer += here;
      spares.push_back({slot, loads_[rank] - shares_[slot], Excess(loads_[rank]) - here});
    }
    for (Spare& spare : spares) spare.gain += experts[layer_[spare.slot]].with_fewer;
    // Of the change of replicas, where the spare one's slot gets `share`.
    const auto gain = [&](const Spare& spare, int32_t expert, double share) {
      return experts[expert].with_more + spare.gain - Excess(spare.rest + share);
    };
    const auto consider = [&](const Spare& spare, int32_t expert) {
      const double gained = gain(spare, expert, experts[expert].share_with_more);
      if (gained > worth_ * Cost(spare.slot) && !layer_.Holds(spare.slot / size_, expert))
        Choose(gained / Cost(spare.slot), {{spare.slot, expert}});
    };
    for (const int32_t own : tried_) {
      for (const Spare& spare : spares) {
        consider(spare, layer_[own]);
        for (int32_t slot = first_; spare.slot == own && slot < end_; ++slot)
          consider(spare, layer_[slot]);
      }
    }
    if (!best_.empty()) return;

    // Its heaviest expert may need the lightest rank, which has no spare slot. So one of that
    // rank's takes a spare slot elsewhere.
    const int32_t hot = layer_[tried_.front()];
    const int32_t rank = ByLoad().front().second;
    if (layer_.Holds(rank, hot)) return;
    for (int32_t slot = rank * size_; slot < rank * size_ + std::ssize(tried_); ++slot) {
      for (const Spare& spare : spares) {
        const double worth = gain(spare, hot, shares_[slot]) +
                             Gain(rank, experts[hot].share_with_more - shares_[slot]);
        if (worth > worth_ && layer_[spare.slot] != hot &&
            !layer_.Holds(spare.slot / size_, layer_[slot]))
          Choose(worth, {{spare.slot, layer_[slot]}, {slot, hot}});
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

  double Cost(int32_t slot) const {
    return layer_[slot] == layer_.original(slot) ? 1 : kCostOfAMovedSlot;
  }
  void Choose(double worth, std::initializer_list<Layer::Change> changes) {
    worth_ = worth;
    best_ = changes;
  }

  const Layer& layer_;
  const double ceiling_;
  const int32_t size_;                // Of a rank.
  const std::vector<double> shares_;  // By slot.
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
    if (search.HasGained()) return true;
    layer.Rewind(before);
  }
  for (const auto [slot, expert] : swap) layer.Set(slot, expert);
  return !swap.empty();
}

}  // namespace moeroute::kernels::rebalance
