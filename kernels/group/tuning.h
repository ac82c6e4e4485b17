// How grouping is cut into thread blocks. Measured on an H100 with `./run bench`.
#pragma once

#include <array>

#include "kernels/group/group.h"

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

// More routes take two passes over tiles. There are kFewTiles, so long as their size is within
// these limits. Each block of the second pass adds up every tile's counts, so with more than
// kTilesWithoutScan a pass in between does it once.
inline constexpr int kMinTileRoutes = 256;
inline constexpr int kMaxTileRoutes = 2048;
inline constexpr int kFewTiles = 64;
inline constexpr int kTilesWithoutScan = 128;

// The route counts after which another kernel or tiling takes over, for the tests.
inline constexpr std::array kGroupThresholds = {32 * kMinGroupWarps,
                                                32 * kMaxGroupWarps,
                                                kRoutesForOneLaunch,
                                                kFewTiles* kMinTileRoutes,
                                                kFewTiles * 32 * kMaxGroupWarps,
                                                kFewTiles* kMaxTileRoutes,
                                                kTilesWithoutScan* kMaxTileRoutes};

// Calls fix(field, value) for all that the kernels for a plain alignment or permutation take for
// granted.
template <class Args, class Fix>
MOEROUTE_SHARED void ForAssumptions(Args& args, Fix fix) {
  fix(args.bucketing, Bucketing::kExpert);
  fix(args.ids.dtype, DType::kInt32);
  fix(args.only_if, nullptr);
  fix(args.counts, nullptr);
  fix(args.membership, nullptr);
  fix(args.weights, nullptr);
  fix(args.sorted_tokens, nullptr);
  fix(args.rank_starts, nullptr);
}

inline bool IsPlainAlignment(const GroupArgs& args) {
  bool plain = args.sorted != nullptr;
  ForAssumptions(args, [&](auto field, auto value) { plain &= field == value; });
  return plain;
}

}  // namespace moeroute::kernels
