#pragma once

#include <span>

#include "kernels/rebalance/layer.h"

namespace moeroute::kernels::rebalance {

// Fills the empty slots of some ranks, which are to hold these experts and hold no others. Each
// gets a replica, if need be in place of another's spare one. No rank gets a second replica of an
// expert until it has them all.
void Fill(Layer& layer, int32_t first_rank, int32_t ranks, std::span<const int32_t> experts);

}  // namespace moeroute::kernels::rebalance
