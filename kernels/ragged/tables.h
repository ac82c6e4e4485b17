// The arguments of Ragged, and the scalar steps that both back ends share.
#pragma once

#include "kernels/cuda/gpu.h"
#include "kernels/element.h"

namespace moeroute::kernels {

// Level 0 is rows, and the others are the sizes of tile.
inline constexpr int kRaggedLevels = 5;

struct RaggedArgs {
  int32_t routes = 0;
  int32_t experts = 0;
  const int32_t* row_of_route = nullptr;
  const int32_t* ends = nullptr;
  const float* weights = nullptr;

  int32_t* route_of_row = nullptr;
  float* row_weights = nullptr;
  int32_t* counts = nullptr;
  int32_t* starts = nullptr;
  int32_t starts_pitch = 0;
  int32_t* tiles = nullptr;
  int32_t tiles_pitch = 0;
};

// Of route i, and of row i if that is unused.
MOEROUTE_SHARED void InvertRoute(const RaggedArgs& args, int32_t i) {
  const int32_t row = args.row_of_route[i];
  const float weight = args.weights[i];
  if (i >= args.ends[args.experts - 1]) {
    args.route_of_row[i] = -1;
    args.row_weights[i] = 0;
  }
  if (row < 0 || row >= args.routes) return;
  args.route_of_row[row] = i;
  args.row_weights[row] = weight;
}

// An expert's rows, or its tiles.
MOEROUTE_SHARED int32_t CountAt(const RaggedArgs& args, int32_t level, int32_t expert) {
  if (expert >= args.experts) return 0;
  const int32_t rows = args.ends[expert] - (expert > 0 ? args.ends[expert - 1] : 0);
  return level == 0 ? rows : (rows + (8 << level) - 1) >> (3 + level);
}

MOEROUTE_SHARED int32_t* TilesAt(const RaggedArgs& args, int32_t level) {
  return args.tiles + int64_t{level - 1} * args.tiles_pitch;
}

// Also for the one after the last, whose count is 0.
MOEROUTE_SHARED void WriteExpert(const RaggedArgs& args, int32_t level, int32_t expert,
                                 int32_t start, int32_t count) {
  args.starts[level * args.starts_pitch + expert] = start;
  if (level == 0 && expert < args.experts) args.counts[expert] = count;
  for (int32_t i = 0; level > 0 && start >= 0 && i < count && start + i < args.tiles_pitch; ++i)
    TilesAt(args, level)[start + i] = i << 16 | expert;
}

cudaError_t LoadRaggedKernel(const GpuInfo& gpu);
cudaError_t LaunchRagged(const RaggedArgs& args, const Queue& queue);

}  // namespace moeroute::kernels
