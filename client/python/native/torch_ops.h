// Kernels for the custom operators that moeroute/ops.py defines. A call never enters Python.
#pragma once

#include <absl/status/status.h>

#include <string>
#include <tuple>
#include <vector>

namespace moeroute::python {

struct TorchOp {
  std::string name;       // In torch's namespace "moeroute".
  std::string operation;  // As in OperatorNamed().
  // Each argument's field and its type in the schema. A tensor whose field is "" only gives the
  // device, and sizes.
  std::vector<std::pair<std::string, std::string>> arguments;
  // A field, a tensor's place among the arguments, and which dimension; -1 for its dtype.
  std::vector<std::tuple<std::string, int, int>> derived;
  // Fields. One that the call does not produce is an empty int32 vector.
  std::vector<std::string> results;
  bool as_vllm = false;  // Its selection follows vLLM's kernels where their rules are not ours.
};

// `library` is as in TorchAbi::Open(). Needs the GIL.
absl::Status ImplementTorchOp(const std::string& library, const TorchOp& op);

}  // namespace moeroute::python
