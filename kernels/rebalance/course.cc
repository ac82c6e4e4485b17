#include "kernels/rebalance/course.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <queue>

#include "kernels/rebalance/fill.h"
#include "kernels/rebalance/nodes.h"
#include "kernels/rebalance/search.h"

namespace moeroute::kernels::rebalance {
namespace {

// Balances, of the ranks against the busiest node's mean. The gap between the first two keeps a
// layer from chasing the noise between two windows of the same traffic.
constexpr double kLeftAlone = 0.97;
constexpr double kAim = 0.982;
constexpr double kAimAfresh = 0.995;
// A swap of two groups moves about a quarter of a layer.
constexpr double kLeastGainOfNodes = 0.03;
// Moves are not worth their cost if, at their rate, moving every slot would gain less balance.
constexpr double kLeastGainOfAllSlots = 0.15;
constexpr int kMostSteps = 512;

}  // namespace

Course::Course(Layer layer, bool afresh) : layer_(std::move(layer)) {
  const Sizes& sizes = layer_.sizes();
  if (afresh) {
    SettleNodes(layer_, 0);
    const double ceiling = EvenLoad(layer_) / kAimAfresh;
    for (int step = 0; step < kMostSteps && Relieve(layer_, ceiling, /*recounts=*/false);) ++step;
    MarkStop();
    return;
  }
  std::vector<int32_t> experts(sizes.experts);
  std::iota(experts.begin(), experts.end(), 0);
  Fill(layer_, 0, sizes.ranks, experts);
  MarkStop();
  // That took no heed of the nodes.
  for (int32_t slot = 0; slot < sizes.slots; ++slot) {
    if (layer_[slot] != layer_.original(slot)) layer_.Set(slot, layer_.original(slot));
  }
  SettleNodes(layer_, kLeastGainOfNodes);
  settled_ = stops_.size();
  MarkStop();
  const double even = EvenLoad(layer_);
  if (std::ranges::max(layer_.RankLoads()) * kLeftAlone <= even) return;
  for (int step = 0; step < kMostSteps && Relieve(layer_, even / kAim, /*recounts=*/true); ++step)
    MarkStop();
}

void Course::MarkStop() { stops_.push_back({layer_.changes(), layer_.Moves(), layer_.Balance()}); }

Course::Leg Course::BestLeg(int64_t spare_moves) const {
  const Stop& from = stops_[at_];
  const auto moves_to = [&](size_t stop) { return stops_[stop].moves - from.moves; };
  if (at_ < settled_) return moves_to(settled_) <= spare_moves ? Leg{HUGE_VAL, settled_} : Leg{};
  Leg best = {kLeastGainOfAllSlots / layer_.sizes().slots};
  for (size_t stop = at_ + 1; stop < stops_.size(); ++stop) {
    const double gain =
        (stops_[stop].balance - from.balance) / std::max(1.0 * moves_to(stop), 0.01);
    if (gain > best.gain && moves_to(stop) <= spare_moves) best = {gain, stop};
  }
  return best;
}

void Course::Finish(std::span<Course> courses, int64_t spare_moves) {
  std::priority_queue<std::pair<double, Course*>> gains;
  for (Course& course : courses) gains.emplace(HUGE_VAL, &course);
  while (!gains.empty()) {
    const auto [promised, course] = gains.top();
    gains.pop();
    const Leg leg = course->BestLeg(spare_moves);
    if (leg.to == 0) continue;
    if (leg.gain >= promised) {
      spare_moves -= course->stops_[leg.to].moves - course->stops_[course->at_].moves;
      course->at_ = leg.to;
    }
    gains.emplace(leg.gain, course);
  }
  for (Course& course : courses) {
    course.layer_.Rewind(course.stops_[course.at_].changes);
    course.layer_.KeepOldSlots();
  }
}

}  // namespace moeroute::kernels::rebalance
