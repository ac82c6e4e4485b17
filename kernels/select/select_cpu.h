#pragma once

#include "kernels/select/select.h"

namespace moeroute::kernels {

// Runs on the best instruction set at hand. `id_copy` is null or has room for every output id.
void SelectOnCpu(const SelectArgs& args, int32_t* id_copy);

}  // namespace moeroute::kernels
