// How grouping is cut into thread blocks. Measured on an H100 with `./run bench`.
#pragma once

namespace moeroute::kernels {

inline constexpr int kMaxGroupWarps = 16;
inline constexpr int kMinGroupWarps = 8;  // Also the most whose tables fit above 2,048 buckets.
inline constexpr int kMaxRoutesPerThread = 4;
inline constexpr int kMaxClusterBlocks = 8;

// One block takes this many routes by itself; more are spread over a cluster.
inline constexpr int kRoutesForOneBlock = 512;

// With two passes, tiles grow until there are no more than this many. Each block of the second
// pass adds up every tile's counts, so beyond it a pass in between does that once.
inline constexpr int kTilesWithoutScan = 64;

// The route counts after which another kernel or tiling takes over, for the tests.
inline constexpr int kGroupThresholds[] = {512, 4096, 8192, 16384, 32768, 65536, 131072};

}  // namespace moeroute::kernels
