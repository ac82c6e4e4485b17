#pragma once

#include "kernels/spread/spread.h"

namespace moeroute::kernels {

void SpreadOnCpu(const SpreadArgs& args);

}  // namespace moeroute::kernels
