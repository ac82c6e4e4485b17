// When `route` is one launch. Measured on an H100 with `./run bench`.
#pragma once

#include <array>

namespace moeroute::kernels {

// Above this, selecting on the whole GPU gains more than a second launch costs.
inline constexpr int kMaxFusedRows = 128;

// One block takes this many rows by itself; more are spread over a cluster.
inline constexpr int kRowsForOneBlock = 4;
inline constexpr int kClusterBlocks = 8;

// For the tests.
inline constexpr std::array kRouteThresholds = {kRowsForOneBlock, kMaxFusedRows};

}  // namespace moeroute::kernels
