// The part of PyTorch's stable C ABI that the custom operators use. It is looked up at run time, so
// one build serves every torch from 2.10 on, and needs none.
#pragma once

#include <absl/status/statusor.h>

#include <string>

#include "kernels/tensor.h"

namespace moeroute::python {

class TorchAbi {
 public:
  using Value = uint64_t;  // One argument or result of a boxed call.
  using Kernel = void (*)(Value* stack, uint64_t arguments, uint64_t results);

  // `library` is the file of torch._C, which is loaded.
  static absl::StatusOr<TorchAbi> Open(const std::string& library);

  // For the CPU and CUDA. torch.library has the operator's schema.
  absl::Status Implement(const std::string& name, Kernel kernel) const;
  // Raises RuntimeError in the caller. It unwinds with torch's own C++ runtime.
  void Fail(const char* message) const { check_(false, "moeroute", "", 0, message); }

  // Each takes what an argument holds.
  std::optional<Value> TakeOptional(Value value) const;
  std::string TakeString(Value value) const;
  void DropTensor(Value tensor) const { delete_tensor_(tensor); }

  // With `may_copy`, replaces `tensor` by a dense copy if the kernels cannot read its layout.
  absl::StatusOr<Tensor> View(std::string_view name, Value& tensor, bool may_copy,
                              bool may_have_gaps) const;
  // Gives `shape` its data.
  absl::StatusOr<Value> Allocate(Tensor& shape) const;
  Stream CurrentStream(Device device) const;

 private:
  template <class... Arguments>
  using Function = int32_t (*)(Arguments...);

  std::array<int32_t, 8> dtypes_ = {};  // By DType.
  int32_t cpu_ = 0;
  int32_t cuda_ = 0;
  Function<const char*, const char*, const char*, uint32_t, void**> open_library_ = nullptr;
  Function<void*, const char*, Kernel, uint64_t> implement_ = nullptr;
  void (*check_)(bool, const char*, const char*, uint32_t, const char*) = nullptr;
  Function<Value*> delete_value_ = nullptr;  // From torch 2.13.
  Function<Value, const char**> characters_ = nullptr;
  Function<Value> delete_string_ = nullptr;
  Function<Value> delete_tensor_ = nullptr;
  Function<Value, void**> data_ = nullptr;
  Function<Value, int64_t*> rank_ = nullptr;
  Function<Value, int64_t**> sizes_ = nullptr;
  Function<Value, int64_t**> strides_ = nullptr;
  Function<Value, int32_t*> dtype_ = nullptr;
  Function<Value, int32_t*> device_type_ = nullptr;
  Function<Value, int32_t*> device_index_ = nullptr;
  Function<int64_t, const int64_t*, const int64_t*, int32_t, int32_t, int32_t, Value*> empty_ =
      nullptr;
  Function<Value, Value, int32_t> copy_ = nullptr;
  Function<int32_t, Stream*> stream_ = nullptr;  // In CUDA builds.
};

}  // namespace moeroute::python
