#include "client/python/native/torch_abi.h"

#include <absl/strings/str_join.h>
#include <dlfcn.h>

#include <algorithm>
#include <bit>

#include "kernels/names.h"
#include "kernels/status.h"

namespace moeroute::python {

namespace {

using Value = TorchAbi::Value;
template <class... Arguments>
using Function = int32_t (*)(Arguments...);

struct {
  std::array<int32_t, kernels::kDTypeNames.size()> dtypes;  // By DType.
  int32_t cpu;
  int32_t cuda;
  Function<const char*, const char*, const char*, uint32_t, void**> open_library;
  Function<void*, const char*, TorchAbi::Kernel, uint64_t> implement;
  void (*check)(bool, const char*, const char*, uint32_t, const char*);
  Function<Value*> delete_value;  // From torch 2.13.
  Function<Value, const char**> characters;
  Function<Value> delete_string;
  Function<void*> delete_tensor;
  Function<void*, void**> data;
  Function<void*, int64_t*> rank;
  Function<void*, int64_t**> sizes;
  Function<void*, int64_t**> strides;
  Function<void*, int32_t*> dtype;
  Function<void*, int32_t*> device_type;
  Function<void*, int32_t*> device_index;
  Function<int64_t, const int64_t*, const int64_t*, int32_t, int32_t, int32_t, void**> empty;
  Function<void*, void*, int32_t> copy;
  Function<int32_t, Stream*> stream;  // In CUDA builds.
} torch;

}  // namespace

void TorchAbi::Drop::operator()(void* tensor) const { torch.delete_tensor(tensor); }

absl::Status TorchAbi::Open(const std::string& library) {
  void* const handle = dlopen(library.c_str(), RTLD_NOW | RTLD_NOLOAD);
  absl::Status status;
  const auto find = [&]<class F>(F& function, const std::string& name, bool needed = true) {
    function = reinterpret_cast<F>(dlsym(handle, name.c_str()));
    if (function != nullptr || !needed) return;
    status.Update(
        absl::FailedPreconditionError("torch must be 2.10 or later, got one without " + name));
  };
  const auto constant = [&](std::string_view name) {
    Function<> get = nullptr;
    find(get, absl::StrCat("aoti_torch_", name));
    return get != nullptr ? get() : -1;
  };
  std::ranges::transform(
      kernels::NamesOf(DType()), torch.dtypes.begin(),
      [&](std::string_view name) { return constant(absl::StrCat("dtype_", name)); });
  torch.cpu = constant("device_type_cpu");
  torch.cuda = constant("device_type_cuda");
  find(torch.open_library, "aoti_torch_library_init_impl");
  find(torch.implement, "torch_library_impl");
  find(torch.check, "aoti_torch_check");
  find(torch.delete_value, "torch_delete_stable_ivalue", false);
  find(torch.characters, "torch_string_c_str");
  find(torch.delete_string, "torch_delete_string");
  find(torch.delete_tensor, "aoti_torch_delete_tensor_object");
  find(torch.data, "aoti_torch_get_data_ptr");
  find(torch.rank, "aoti_torch_get_dim");
  find(torch.sizes, "aoti_torch_get_sizes");
  find(torch.strides, "aoti_torch_get_strides");
  find(torch.dtype, "aoti_torch_get_dtype");
  find(torch.device_type, "aoti_torch_get_device_type");
  find(torch.device_index, "aoti_torch_get_device_index");
  find(torch.empty, "aoti_torch_empty_strided");
  find(torch.copy, "aoti_torch_copy_");
  find(torch.stream, "aoti_torch_get_current_cuda_stream", false);
  return status;
}

void TorchAbi::Fail(const char* message) { torch.check(false, "moeroute", "", 0, message); }

absl::Status TorchAbi::Implement(const std::string& name, Kernel kernel) {
  constexpr uint64_t kVersion = uint64_t{2} << 56 | uint64_t{10} << 48;
  for (const char* key : {"CPU", "CUDA"}) {
    void* library = nullptr;  // Kept for the life of the process.
    if (torch.open_library("moeroute", key, __FILE__, __LINE__, &library) != 0 ||
        torch.implement(library, name.c_str(), kernel, kVersion) != 0) {
      return absl::InternalError("torch refused the operator " + name);
    }
  }
  return absl::OkStatus();
}

std::optional<TorchAbi::Value> TorchAbi::TakeOptional(Value value) {
  auto* const box = std::bit_cast<Value*>(value);
  if (box == nullptr) return std::nullopt;
  const Value held = *box;
  if (torch.delete_value != nullptr) {
    torch.delete_value(box);
  } else {
    delete box;
  }
  return held;
}

std::string TorchAbi::TakeString(Value value) {
  const char* characters = "";
  torch.characters(value, &characters);
  std::string text = characters;
  torch.delete_string(value);
  return text;
}

absl::StatusOr<Tensor> TorchAbi::View(std::string_view name, Array& array, Use use) {
  void* const tensor = array.get();
  int64_t rank = 0;
  int64_t* sizes = nullptr;
  int64_t* strides = nullptr;
  int32_t dtype = 0;
  int32_t device_type = 0;
  Tensor view;
  if ((torch.rank(tensor, &rank) | torch.sizes(tensor, &sizes) | torch.strides(tensor, &strides) |
       torch.dtype(tensor, &dtype) | torch.device_type(tensor, &device_type) |
       torch.data(tensor, &view.data)) != 0 ||
      (device_type != torch.cpu && device_type != torch.cuda)) {
    return Invalid("%s must be a dense tensor on the CPU or a CUDA GPU, got another", name);
  }
  if (rank != 1 && rank != 2) return Invalid("%s must have 1 or 2 dimensions, got %d", name, rank);
  const auto* const known = std::ranges::find(torch.dtypes, dtype);
  if (known == torch.dtypes.end()) {
    return Invalid("%s.dtype must be one of (%s), got torch's number %d", name,
                   absl::StrJoin(kernels::NamesOf(DType()), ", "), dtype);
  }
  view.dtype = static_cast<DType>(known - torch.dtypes.begin());
  view.rank = static_cast<int>(rank);
  std::copy_n(sizes, rank, view.shape.begin());
  if (device_type == torch.cuda) torch.device_index(tensor, &view.device.cuda_ordinal);
  if (TakeStrides(view, strides, use)) return view;
  if (use > Use::kReadRows)
    return Invalid("%s must be contiguous, got strides (%s)", name,
                   absl::StrJoin(strides, strides + rank, ", "));
  view.row_stride = 0;
  ASSIGN_OR_RETURN(Array copy, Make(nullptr, name, view));
  if (torch.copy(copy.get(), tensor, 0) != 0)
    return absl::InternalError(absl::StrCat("torch could not copy ", name));
  array = std::move(copy);
  return view;
}

absl::StatusOr<TorchAbi::Array> TorchAbi::Make(const Array* /*like*/, std::string_view /*name*/,
                                               Tensor& shape) {
  const std::array<int64_t, 2> strides = {std::max<int64_t>(shape.columns(), 1), 1};
  void* tensor = nullptr;
  if (torch.empty(shape.rank, shape.shape.data(), strides.data(),
                  torch.dtypes[static_cast<int>(shape.dtype)],
                  shape.device.is_cuda() ? torch.cuda : torch.cpu, shape.device.cuda_ordinal,
                  &tensor) != 0) {
    return absl::ResourceExhaustedError("torch could not allocate " + shape.ToString());
  }
  torch.data(tensor, &shape.data);
  return Array(tensor);
}

Stream TorchAbi::StreamOf(const Array& /*tensor*/, Device gpu) {
  Stream stream = nullptr;
  torch.stream(gpu.cuda_ordinal, &stream);
  return stream;
}

}  // namespace moeroute::python
