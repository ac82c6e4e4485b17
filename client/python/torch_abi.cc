#include "client/python/torch_abi.h"

#include <absl/strings/str_join.h>
#include <dlfcn.h>

#include <algorithm>
#include <bit>

#include "kernels/names.h"
#include "kernels/status.h"

namespace moeroute::python {

absl::StatusOr<TorchAbi> TorchAbi::Open(const std::string& library) {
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
  TorchAbi abi;
  std::ranges::transform(
      kernels::NamesOf(DType()), abi.dtypes_.begin(),
      [&](std::string_view name) { return constant(absl::StrCat("dtype_", name)); });
  abi.cpu_ = constant("device_type_cpu");
  abi.cuda_ = constant("device_type_cuda");
  find(abi.open_library_, "aoti_torch_library_init_impl");
  find(abi.implement_, "torch_library_impl");
  find(abi.check_, "aoti_torch_check");
  find(abi.delete_value_, "torch_delete_stable_ivalue", false);
  find(abi.characters_, "torch_string_c_str");
  find(abi.delete_string_, "torch_delete_string");
  find(abi.delete_tensor_, "aoti_torch_delete_tensor_object");
  find(abi.data_, "aoti_torch_get_data_ptr");
  find(abi.rank_, "aoti_torch_get_dim");
  find(abi.sizes_, "aoti_torch_get_sizes");
  find(abi.strides_, "aoti_torch_get_strides");
  find(abi.dtype_, "aoti_torch_get_dtype");
  find(abi.device_type_, "aoti_torch_get_device_type");
  find(abi.device_index_, "aoti_torch_get_device_index");
  find(abi.empty_, "aoti_torch_empty_strided");
  find(abi.copy_, "aoti_torch_copy_");
  find(abi.stream_, "aoti_torch_get_current_cuda_stream", false);
  RETURN_IF_ERROR(status);
  return abi;
}

absl::Status TorchAbi::Implement(const std::string& name, Kernel kernel) const {
  constexpr uint64_t kVersion = uint64_t{2} << 56 | uint64_t{10} << 48;
  for (const char* key : {"CPU", "CUDA"}) {
    void* library = nullptr;  // Kept for the life of the process.
    if (open_library_("moeroute", key, __FILE__, __LINE__, &library) != 0 ||
        implement_(library, name.c_str(), kernel, kVersion) != 0) {
      return absl::InternalError("torch refused the operator " + name);
    }
  }
  return absl::OkStatus();
}

std::optional<TorchAbi::Value> TorchAbi::TakeOptional(Value value) const {
  auto* const box = std::bit_cast<Value*>(value);
  if (box == nullptr) return std::nullopt;
  const Value held = *box;
  if (delete_value_ != nullptr) {
    delete_value_(box);
  } else {
    delete box;
  }
  return held;
}

std::string TorchAbi::TakeString(Value value) const {
  const char* characters = "";
  characters_(value, &characters);
  std::string text = characters;
  delete_string_(value);
  return text;
}

absl::StatusOr<Tensor> TorchAbi::View(std::string_view name, Value& tensor, bool may_copy,
                                      bool may_have_gaps) const {
  int64_t rank = 0;
  int64_t* sizes = nullptr;
  int64_t* strides = nullptr;
  int32_t dtype = 0;
  int32_t device_type = 0;
  Tensor view;
  if ((rank_(tensor, &rank) | sizes_(tensor, &sizes) | strides_(tensor, &strides) |
       dtype_(tensor, &dtype) | device_type_(tensor, &device_type) | data_(tensor, &view.data)) !=
          0 ||
      (device_type != cpu_ && device_type != cuda_)) {
    return Invalid("%s must be a dense tensor on the CPU or a CUDA GPU, got another", name);
  }
  if (rank != 1 && rank != 2) return Invalid("%s must have 1 or 2 dimensions, got %d", name, rank);
  const auto* const known = std::ranges::find(dtypes_, dtype);
  if (known == dtypes_.end()) {
    return Invalid("%s.dtype must be one of (%s), got torch's number %d", name,
                   absl::StrJoin(kernels::NamesOf(DType()), ", "), dtype);
  }
  view.dtype = static_cast<DType>(known - dtypes_.begin());
  view.rank = static_cast<int>(rank);
  std::copy_n(sizes, rank, view.shape.begin());
  if (device_type == cuda_) device_index_(tensor, &view.device.cuda_ordinal);
  if (view.size() == 0) return view;
  const int64_t stride = view.rows() > 1 ? strides[0] : view.columns();
  if ((view.columns() == 1 || strides[1] == 1) &&
      (may_have_gaps ? stride >= view.columns() : stride == view.columns())) {
    view.row_stride = stride;
    return view;
  }
  if (!may_copy)
    return Invalid("%s must be contiguous, got strides (%s)", name,
                   absl::StrJoin(strides, strides + rank, ", "));
  ASSIGN_OR_RETURN(const Value copy, Allocate(view));
  const Value original = std::exchange(tensor, copy);
  const bool copied = copy_(copy, original, 0) == 0;
  DropTensor(original);
  if (copied) return view;
  return absl::InternalError(absl::StrCat("torch could not copy ", name));
}

absl::StatusOr<TorchAbi::Value> TorchAbi::Allocate(Tensor& shape) const {
  const std::array<int64_t, 2> strides = {std::max<int64_t>(shape.columns(), 1), 1};
  Value tensor = 0;
  if (empty_(shape.rank, shape.shape.data(), strides.data(), dtypes_[static_cast<int>(shape.dtype)],
             shape.device.is_cuda() ? cuda_ : cpu_, shape.device.cuda_ordinal, &tensor) != 0) {
    return absl::ResourceExhaustedError("torch could not allocate " + shape.ToString());
  }
  data_(tensor, &shape.data);
  return tensor;
}

Stream TorchAbi::CurrentStream(Device device) const {
  Stream stream = nullptr;
  if (device.is_cuda()) stream_(device.cuda_ordinal, &stream);
  return stream;
}

}  // namespace moeroute::python
