#pragma once

#include <optional>
#include <span>

#include "kernels/rebalance/layer.h"

namespace moeroute::kernels::rebalance {

// A layer's way to its best placement, and the points at which it can stop.
class Course {
 public:
  // `layer` has no changes yet. With `afresh` its moves cost nothing.
  Course(Layer layer, bool afresh);

  // Those that it cannot do without: into empty slots, and of experts that have no replica.
  int32_t fewest_moves() const { return first_.moves; }

  // Gives each the placement at which it stops. They may have a limit on the moves beyond their
  // fewest, and spend those where each gains the most balance. With a higher limit, no layer has
  // less balance.
  static void Finish(std::span<Course> courses, std::optional<int64_t> spare_moves);

  const Layer& layer() const { return layer_; }

 private:
  struct Stop {
    size_t changes;
    int32_t moves;
    double balance;
  };

  Stop Here() const;
  // Marks a stop at each step. Returns whether the busiest rank ends below `enough`.
  bool Search(double ceiling, double enough, bool recounts);
  // Keeps the stops that are better than all those with no more moves, as far as they are worth it.
  void Prune(double goal);
  // The next stop that gains the most for each move.
  std::pair<double, size_t> BestLeg(const Stop& from) const;

  Layer layer_;
  Stop first_;               // It may break the rules of nodes and repeats.
  std::vector<Stop> stops_;  // These keep them.
};

}  // namespace moeroute::kernels::rebalance
