#pragma once

#include <cstdint>
#include <vector>

#include "kernels/balanced/balanced.h"
#include "kernels/checker.h"
#include "kernels/select/stage.h"

namespace moeroute::kernels {

// The rules of ep_size, ep_rank and topn_per_rank, for a valid num_experts and topk.
bool CheckCycle(const Balanced& op, Checker& check);
void LowerCycle(const Balanced& op, SelectArgs& args);

// torch.randperm(experts) from a CPU generator seeded with 1024.
std::vector<int32_t> ShuffledExperts(int32_t experts);

}  // namespace moeroute::kernels
