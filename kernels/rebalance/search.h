#pragma once

#include "kernels/rebalance/layer.h"

namespace moeroute::kernels::rebalance {

inline constexpr int kMostSteps = 512;  // Of one search.

// The mean load of the busiest node's ranks. No change within the nodes takes every rank below it.
double EvenLoad(const Layer& layer);

// Makes the change, within the busiest rank's node, that takes the most load over `ceiling` off the
// ranks for each slot that it moves: it swaps two slots or, with `recounts`, gives a spare
// replica's slot to another expert. False if none helps. It takes time in proportion to the slots.
bool Relieve(Layer& layer, double ceiling, bool recounts);

}  // namespace moeroute::kernels::rebalance
