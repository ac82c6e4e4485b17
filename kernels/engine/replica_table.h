// A plan keeps its replica map as int32, and wide enough for any placement, so that an update
// changes no address or size that a graph has captured.
#pragma once

#include <absl/status/status.h>

#include "kernels/engine/operator.h"
#include "kernels/fields.h"

namespace moeroute::kernels {

// Gives a route that has num_physical_experts and no map one in which each expert has the slot of
// its own id.
absl::Status PlaceInOrder(Operator& op);

// The width at which a new plan keeps the map of `op`, or 0 if it has none.
int64_t PlannedWidth(Operator& op);

// The shape in which a new plan keeps a constant of `op`.
Tensor AsPlanned(Operator& op, const Field& constant);
// Whether a field is a map, or its counts, for as many experts as `kept` is.
bool IsPlacementFor(const Field& field, const Tensor& kept);

// Replaces a checked map and its counts, which are in host memory, by those of that width.
absl::Status FitReplicas(Operator& op, int64_t width);

}  // namespace moeroute::kernels
