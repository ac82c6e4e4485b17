#include "kernels/rebalance/course.h"

#include <algorithm>
#include <numeric>
#include <queue>
#include <utility>

#include "kernels/rebalance/afresh.h"
#include "kernels/rebalance/fill.h"
#include "kernels/rebalance/nodes.h"
#include "kernels/rebalance/search.h"

namespace moeroute::kernels::rebalance {
namespace {

// Balances, of the ranks against the busiest node's mean. The gap between the first two keeps a
// layer from chasing the noise between two windows of the same traffic.
constexpr double kLeftAlone = 0.97;
constexpr double kAim = 0.982;
// Where planning afresh does not reach those, a layer may stay so far behind that.
constexpr double kMostBehind = 0.0099;
// Of a rank's mean load, in one slot.
constexpr double kMostShare = 1.5;
// A swap of two groups moves about a quarter of a layer.
constexpr double kLeastGainOfNodes = 0.03;
// Past its goal, moves are not worth their cost if at their rate all the slots would gain less.
constexpr double kLeastGainOfAllSlots = 0.15;

double Busiest(const Layer& layer) { return std::ranges::max(layer.RankLoads()); }

}  // namespace

Course::Course(Layer layer, bool afresh) : layer_(std::move(layer)) {
  const Sizes& sizes = layer_.sizes();
  if (afresh) {
    SettleNodes(layer_, 0);
    Polish(layer_);
    stops_ = {first_ = Here()};
    return;
  }
  std::vector<int32_t> experts(sizes.experts);
  std::iota(experts.begin(), experts.end(), 0);
  const std::vector<int32_t> original(layer_.slots().begin(), layer_.slots().end());
  Fill(layer_, 0, sizes.ranks, experts);
  first_ = Here();
  layer_.SetAll(original);  // That took no heed of the nodes.
  SettleNodes(layer_, kLeastGainOfNodes);
  stops_ = {Here()};
  const double even = EvenLoad(layer_);
  if (Busiest(layer_) * kLeftAlone <= even) return;

  // Three ways, each with more moves. The first would stall if a hot expert lacks many replicas.
  const std::vector<int32_t> settled(layer_.slots().begin(), layer_.slots().end());
  double enough = even / kLeftAlone;
  const bool is_near = std::ranges::max(layer_.Shares()) < kMostShare * even;
  if (!is_near || !Search(even / kAim, enough, /*recounts=*/true)) {
    const std::vector<int32_t> empty(sizes.slots, kEmpty);
    const Layer fresh = Afresh(layer_, empty);
    enough = std::max(enough, even / std::max(even / Busiest(fresh) - kMostBehind, 1e-9));
    if (Busiest(layer_) > enough) {
      layer_.SetAll(settled);
      TakeReplicaCounts(layer_, fresh);
      stops_.push_back(Here());
      if (!Search(std::max(even / kAim, Busiest(fresh)), enough, /*recounts=*/false)) {
        TakeRanks(layer_, fresh);
        stops_.push_back(Here());
      }
    }
  }
  Prune(layer_.Balance() * Busiest(layer_) / enough);
}

Course::Stop Course::Here() const { return {layer_.changes(), layer_.Moves(), layer_.Balance()}; }

bool Course::Search(double ceiling, double enough, bool recounts) {
  const int most = std::clamp(layer_.sizes().slots / 4, 32, kMostSteps);
  for (int step = 0; step < most && Relieve(layer_, ceiling, recounts); ++step)
    stops_.push_back(Here());
  return Busiest(layer_) <= enough;
}

void Course::Prune(double goal) {
  std::ranges::stable_sort(stops_, {},
                           [](const Stop& stop) { return std::pair(stop.moves, -stop.balance); });
  double best = -1;
  std::erase_if(stops_, [&](const Stop& stop) {
    return std::exchange(best, std::max(best, stop.balance)) >= stop.balance;
  });
  size_t last = 0;
  while (last + 1 < stops_.size() && stops_[last].balance < goal) ++last;
  for (auto leg = BestLeg(stops_[last]); leg.first * layer_.sizes().slots > kLeastGainOfAllSlots;
       leg = BestLeg(stops_[last])) {
    last = leg.second;
  }
  stops_.resize(last + 1);
}

std::pair<double, size_t> Course::BestLeg(const Stop& from) const {
  std::pair<double, size_t> best = {0, 0};
  for (size_t at = 0; at < stops_.size(); ++at) {
    const double gain =
        (stops_[at].balance - from.balance) / std::max(stops_[at].moves - from.moves, 1);
    if (gain > best.first) best = {gain, at};
  }
  return best;
}

void Course::Finish(std::span<Course> courses, std::optional<int64_t> spare_moves) {
  std::vector<Stop> reached;
  // The order of the legs does not depend on the limit, which only says where it ends.
  std::priority_queue<std::pair<std::pair<double, size_t>, size_t>> legs;
  for (const Course& course : courses) {
    if (spare_moves) legs.emplace(course.BestLeg(course.first_), reached.size());
    reached.push_back(spare_moves ? course.first_ : course.stops_.back());
  }
  for (int64_t left = spare_moves.value_or(0);
       left > 0 && !legs.empty() && legs.top().first.first > 0;) {
    const auto [leg, layer] = legs.top();
    legs.pop();
    const Course& course = courses[layer];
    const Stop from = reached[layer];
    for (const Stop& stop : std::span(course.stops_).first(leg.second + 1)) {
      if (stop.moves - from.moves <= left && stop.balance > from.balance) reached[layer] = stop;
    }
    left -= std::max(course.stops_[leg.second].moves - from.moves, 1);
    legs.emplace(course.BestLeg(reached[layer]), layer);
  }
  for (size_t layer = 0; layer < courses.size(); ++layer) {
    courses[layer].layer_.Rewind(reached[layer].changes);
    courses[layer].layer_.KeepOldSlots();
  }
}

}  // namespace moeroute::kernels::rebalance
