// The parts of MapExperts and AppendSharedExperts that `route` shares. They ignore the operators'
// per-token tensors.
#pragma once

#include "kernels/checker.h"
#include "kernels/placement/placement.h"
#include "kernels/select/stage.h"

namespace moeroute::kernels {

bool CheckReplicas(const MapExperts& op, Checker& check);
// Once the rest of the selection is lowered.
void LowerReplicas(const MapExperts& op, Pipeline& pipeline);

// For a valid num_experts.
bool CheckShared(const AppendSharedExperts& op, Checker& check);
void LowerShared(const AppendSharedExperts& op, SelectArgs& args);
int64_t ExpertsWithShared(const AppendSharedExperts& op);

}  // namespace moeroute::kernels
