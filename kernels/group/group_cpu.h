#pragma once

#include "kernels/group/group.h"

namespace moeroute::kernels {

void GroupOnCpu(const GroupArgs& args);

}  // namespace moeroute::kernels
