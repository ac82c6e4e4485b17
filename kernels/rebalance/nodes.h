#pragma once

#include "kernels/rebalance/layer.h"

namespace moeroute::kernels::rebalance {

// Gives each node an equal number of groups, as far as it can those that it has, and fills it with
// their experts. Two groups change places where that takes over `least_gain` of the busiest node's
// load off it. A rank keeps two replicas of an expert only if it has all of its node's.
void SettleNodes(Layer& layer, double least_gain);

}  // namespace moeroute::kernels::rebalance
