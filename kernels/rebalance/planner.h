#pragma once

#include <absl/status/status.h>

#include "kernels/rebalance/rebalance.h"

namespace moeroute::kernels {

// For a valid call whose tensors are in host memory. It refuses values that break a rule, and has
// then written nothing.
absl::Status RebalanceOnCpu(const Rebalance& op);

}  // namespace moeroute::kernels
