#pragma once

#include "kernels/group/group.h"

namespace moeroute::kernels {

// `ids` and `buckets` are scratch, with an element for each route.
void GroupOnCpu(const GroupArgs& args, int32_t* ids, int16_t* buckets);

}  // namespace moeroute::kernels
