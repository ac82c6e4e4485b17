// Every operator, written to be obviously right. It shares only the operators' structs with the
// product. Rebalance has many right answers, so its slots are the product's, and only its other
// outputs are worked out here.
#pragma once

#include <map>
#include <string>

#include "kernels/engine/operator.h"
#include "tests/reference/values.h"

namespace moeroute::test {

// By output name, without "out.".
using Results = std::map<std::string, Values>;

struct Expected {
  Results results;
  std::vector<int64_t> ambiguous_rows;  // See Choice::ambiguous.
};

// For a valid call on host tensors. Outputs that it has give only their lengths.
Expected Reference(const kernels::Operator& op);

}  // namespace moeroute::test
