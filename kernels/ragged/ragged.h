// The tables that triton_kernels' matrix products read. For the engines' plugins: it is not an
// operator, and not public.
#pragma once

#include <absl/status/status.h>

#include "kernels/tensor.h"

namespace moeroute::kernels {

// Tiles have 16, 32, 64 or 128 rows of one expert. Matrices may be wider than they need be.
struct Ragged {
  // Of a Permute with blocks of 1, and the routes' weights.
  Tensor row_of_route;
  Tensor expert_ends;
  Tensor weights;

  Tensor route_of_row;  // int32 [routes]; -1 after the last.
  Tensor row_weights;   // float32 [routes]; 0 after the last.
  Tensor counts;        // int32 [experts].
  Tensor starts;  // int32 [5, experts + 1]: each one's first row, and first tile of each size.
  Tensor tiles;   // int32 [4, tiles]: its number in its expert << 16 | the expert, or -1.
};

absl::Status MakeRagged(const Ragged& call, Stream stream);

}  // namespace moeroute::kernels
