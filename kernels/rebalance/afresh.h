// Planning a layer from nothing, and taking such a plan over with few moves.
#pragma once

#include "kernels/rebalance/layer.h"

namespace moeroute::kernels::rebalance {

// Evens out a layer whose moves cost nothing.
void Polish(Layer& layer);

// A plan from nothing, in which each node has the experts that it has in `layer`. `empty` has no
// expert in any slot, and must outlast it.
Layer Afresh(const Layer& layer, std::span<const int32_t> empty);

// Gives each expert as many replicas as it has in `fresh`. The busiest ranks give theirs up.
void TakeReplicaCounts(Layer& layer, const Layer& fresh);

// Gives each rank those experts of one of `fresh`'s that it originally had most of.
void TakeRanks(Layer& layer, const Layer& fresh);

}  // namespace moeroute::kernels::rebalance
