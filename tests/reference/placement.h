#pragma once

#include "tests/reference/reference.h"

namespace moeroute::test {

// All the outputs of a call that has chosen these slots.
Results Describe(const Rebalance& op, const Tensor& slots);

// The first rule that they break, or nothing. Those of nodes and repeats give way to `max_moves`.
std::string BrokenRule(const Rebalance& op, const Tensor& slots);

}  // namespace moeroute::test
