// How spreading is cut into thread blocks.
#pragma once

namespace moeroute::kernels {

// Up to so many routes take one launch of one block. More are counted first, in tiles.
inline constexpr int kRoutesForOneSpreadingBlock = 1024;
inline constexpr int kSpreadingThreads = 512;
inline constexpr int kMostSpreadingTiles = 64;

}  // namespace moeroute::kernels
