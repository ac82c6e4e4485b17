#pragma once

#include "kernels/rows/scatter.h"
#include "kernels/rows/sum.h"

namespace moeroute::kernels {

void ScatterOnCpu(const ScatterArgs& args);
void SumOnCpu(const SumArgs& args);

}  // namespace moeroute::kernels
