// Quantize, Permute and Combine.
#pragma once

#include "tests/reference/stages.h"

namespace moeroute::test {

void AddQuantized(const Quantize& op, Results& results);
void AddPermuted(const Routes& routes, const Permute& op, Results& results);
void AddCombined(const Combine& op, Results& results);

}  // namespace moeroute::test
