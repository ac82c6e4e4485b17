#pragma once

#include <span>

#include "kernels/rebalance/layer.h"

namespace moeroute::kernels::rebalance {

// A layer's way to its best placement, and the points at which it can stop.
class Course {
 public:
  // `layer` has no changes yet. With `afresh` its moves cost nothing.
  Course(Layer layer, bool afresh);

  // Those that it cannot do without: into empty slots, and of experts that have no replica.
  int32_t fewest_moves() const { return stops_.front().moves; }

  // Gives each the placement at which it stops. They have `spare_moves` beyond their fewest, and
  // spend them where each gains the most balance.
  static void Finish(std::span<Course> courses, int64_t spare_moves);

  const Layer& layer() const { return layer_; }

 private:
  struct Stop {
    size_t changes;
    int32_t moves;
    double balance;
  };
  struct Leg {
    double gain = 0;  // For each move.
    size_t to = 0;
  };

  void MarkStop();
  Leg BestLeg(int64_t spare_moves) const;

  Layer layer_;
  std::vector<Stop> stops_;
  size_t settled_ = 0;  // The first stop that keeps the rules of nodes and repeats.
  size_t at_ = 0;
};

}  // namespace moeroute::kernels::rebalance
