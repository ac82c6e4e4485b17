// How grouping is cut into thread blocks. Measured on an H100 with `./run bench`.
#pragma once

#include <array>

namespace moeroute::kernels {

inline constexpr int kMinGroupWarps = 8;
inline constexpr int kMaxGroupWarps = 16;

// The room for a block's counts by warp. With many buckets, fewer warps rank.
inline constexpr int kWarpCountBytes = 33 << 10;

// Up to this many routes take one launch, in which every block ranks them all and writes its share
// of the outputs: about this many bytes, so long as there are no more blocks than this.
inline constexpr int kRoutesForOneLaunch = 2048;
inline constexpr int kOutputBytesPerBlock = 8192;
inline constexpr int kMaxOutputBlocks = 64;

// More routes take two passes over tiles, which grow while there are more than kTilesWithoutScan.
// Each block of the second pass adds up every tile's counts, so beyond that a pass in between does
// it once.
inline constexpr int kMinTileRoutes = 512;
inline constexpr int kMaxTileRoutes = 2048;
inline constexpr int kTilesWithoutScan = 64;

// The route counts after which another kernel or tiling takes over, for the tests.
inline constexpr std::array kGroupThresholds = {
    32 * kMinGroupWarps, 32 * kMaxGroupWarps, kRoutesForOneLaunch,
    kTilesWithoutScan* kMinTileRoutes, kTilesWithoutScan* kMaxTileRoutes};

}  // namespace moeroute::kernels
