// The part of PyTorch's stable C ABI that the custom operators use. It is looked up at run time, so
// one build serves every torch from 2.10 on, and needs none.
#pragma once

#include <absl/status/statusor.h>

#include <string>

#include "client/python/native/call.h"

namespace moeroute::python {

struct TorchAbi {
  using Value = uint64_t;  // One argument or result of a boxed call.
  using Kernel = void (*)(Value* stack, uint64_t arguments, uint64_t results);

  struct Drop {
    void operator()(void* tensor) const;
  };
  using Array = std::unique_ptr<void, Drop>;

  // Before anything else. `library` is the file of torch._C, which is loaded.
  static absl::Status Open(const std::string& library);

  // For the CPU and CUDA. torch.library has the operator's schema.
  static absl::Status Implement(const std::string& name, Kernel kernel);
  // Raises RuntimeError in the caller. It unwinds with torch's own C++ runtime.
  static void Fail(const char* message);

  // Each takes what an argument holds.
  static std::optional<Value> TakeOptional(Value value);
  static std::string TakeString(Value value);

  // As call.h asks.
  static absl::StatusOr<Tensor> View(std::string_view name, Array& array, Use use);
  static absl::StatusOr<Array> Make(const Array* like, std::string_view name, Tensor& shape);
  static Stream StreamOf(const Array& tensor, Device gpu);
};

}  // namespace moeroute::python
