// moeroute/_api/arrays.py deals with every library, but its Python takes several times as long as a
// launch. So a plain torch tensor whose layout fits does not go there.
#include "client/python/native/py_arrays.h"

#include <absl/strings/str_join.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include <algorithm>

#include "client/python/native/convert.h"
#include "client/python/native/gil.h"
#include "kernels/engine/tensor_memory.h"

namespace moeroute::python {
namespace {

using Shared = nb::ndarray<nb::ro>;

#define MOEROUTE_IN_DLPACK(enumerator, name, bytes, code) nb::dlpack::dtype{code, 8 * (bytes), 1},
constexpr std::array kInDlpack = {MOEROUTE_DTYPES(MOEROUTE_IN_DLPACK)};

nb::dlpack::dtype InDlpack(DType dtype) { return kInDlpack[static_cast<int>(dtype)]; }

nb::object HelperNamed(const char* name) {
  return nb::module_::import_("moeroute._api.arrays").attr(name);
}

template <class... Args>
nb::object Helper(const char* name, const Args&... args) {
  return CallPython(HelperNamed(name), args...);
}

// It is never freed.
struct Torch {
  // Null unless `array` is one of its plain tensors. Subclasses may override anything.
  static const Torch* Of(nb::handle array) {
    static const Torch* torch = nullptr;
    if (torch == nullptr && nb::cast<bool>(Helper("is_torch", array))) torch = new Torch;
    const bool plain =
        torch != nullptr && (array.type().is(torch->tensor) || array.type().is(torch->parameter));
    return plain ? torch : nullptr;
  }

  Torch() {
    for (const std::string_view name : kernels::NamesOf(DType()))
      dtypes.push_back(nb::getattr(module, nb::cast(name), nb::none()));
  }

  nb::object module = nb::module_::import_("torch");
  nb::object tensor = module.attr("Tensor");
  nb::object parameter = module.attr("nn").attr("Parameter");
  nb::object to_dlpack = module.attr("utils").attr("dlpack").attr("to_dlpack");
  nb::object data = tensor.attr("data").attr("__get__");
  nb::object is_neg = tensor.attr("is_neg");
  nb::object new_empty = tensor.attr("new_empty");
  nb::object is_cpu = tensor.attr("is_cpu").attr("__get__");
  nb::object is_cuda = tensor.attr("is_cuda").attr("__get__");
  nb::object get_device = tensor.attr("get_device");
  nb::object data_ptr = tensor.attr("data_ptr");
  nb::tuple dtype_keyword = nb::make_tuple(nb::steal(PyUnicode_InternFromString("dtype")));
  std::vector<nb::object> dtypes;
};

// Without its row stride.
absl::StatusOr<Tensor> TensorOf(std::string_view name, Shared shared, DType dtype) {
  Tensor tensor = {.dtype = dtype,
                   .rank = static_cast<int>(shared.ndim()),
                   .data = const_cast<void*>(shared.data())};
  if (tensor.rank != 1 && tensor.rank != 2)
    return Invalid("%s must have 1 or 2 dimensions, got %d", name, tensor.rank);
  std::copy_n(shared.shape_ptr(), tensor.rank, tensor.shape.begin());
  if (shared.device_type() == nb::device::cuda::value) {
    tensor.device = Device::Cuda(shared.device_id());
  } else if (shared.device_type() != nb::device::cpu::value &&
             shared.device_type() != nb::device::cuda_host::value) {
    return Invalid("%s must be on the CPU or a CUDA GPU, got DLPack device type %d", name,
                   shared.device_type());
  }
  tensor.owner = std::make_shared<Shared>(std::move(shared));
  return tensor;
}

// Nothing, if it needs a copy or an explanation.
std::optional<Tensor> ViewInPlace(const Torch& torch, nb::handle array, Use use) {
  const nb::object capsule =
      nb::steal(PyObject_CallFunctionObjArgs(torch.to_dlpack.ptr(), array.ptr(), nullptr));
  if (!capsule) PyErr_Clear();
  Shared shared;
  if (!capsule || !nb::try_cast(capsule, shared, false)) return std::nullopt;
  for (int i = 0; i < std::ssize(kInDlpack); ++i) {
    if (shared.dtype() != InDlpack(DType{i})) continue;
    absl::StatusOr<Tensor> tensor = TensorOf("", shared, DType{i});
    if (tensor.ok() && TakeStrides(*tensor, shared.stride_ptr(), use)) return *std::move(tensor);
  }
  return std::nullopt;
}

// Null if that needs an explanation. torch parses sizes more quickly one by one than in a tuple.
nb::object MakeTensor(const Torch& torch, nb::handle like, Tensor& shape) {
  const nb::int_ rows(shape.rows());
  const nb::int_ columns(shape.columns());
  std::array<PyObject*, 4> arguments = {like.ptr(), rows.ptr(), columns.ptr()};
  arguments[1 + shape.rank] = torch.dtypes[static_cast<int>(shape.dtype)].ptr();
  if (arguments[1 + shape.rank] == Py_None) return {};
  nb::object tensor = nb::steal(PyObject_Vectorcall(torch.new_empty.ptr(), arguments.data(),
                                                    1 + shape.rank, torch.dtype_keyword.ptr()));
  if (!tensor) throw nb::python_error();
  if (!tensor.type().is(torch.tensor)) return {};
  const bool on_gpu = torch.is_cuda(tensor).is(Py_True);
  if (!on_gpu && !torch.is_cpu(tensor).is(Py_True)) return {};
  shape.device = on_gpu ? Device::Cuda(nb::cast<int>(torch.get_device(tensor))) : Device::Cpu();
  shape.data = PyLong_AsVoidPtr(torch.data_ptr(tensor).ptr());
  shape.owner = {tensor.inc_ref().ptr(), [](PyObject* held) {
                   if (!nb::is_alive()) return;
                   const nb::gil_scoped_acquire gil;
                   Py_DECREF(held);
                 }};
  return tensor;
}

}  // namespace

absl::StatusOr<Tensor> PyArrays::View(std::string_view name, nb::handle array, Use use) {
  if (const Torch* torch = Torch::Of(array); torch && torch->is_neg(array).is(Py_False)) {
    if (auto tensor = ViewInPlace(*torch, torch->data(array), use)) return *std::move(tensor);
  }
  const bool writes = use == Use::kWrite;
  const nb::object pair =
      Helper("share", name, array, use <= Use::kReadRows, use == Use::kReadRows);
  const nb::object source = pair[0];
  const DType dtype = ToDType(absl::StrCat(name, ".dtype"), pair[1]);
  Shared shared;
  nb::ndarray<> written;
  if (writes ? !nb::try_cast(source, written, false) : !nb::try_cast(source, shared, false)) {
    return Invalid("%s must be %s array that DLPack can share, got one that is not", name,
                   writes ? "a writable" : "an");
  }
  if (writes) shared = Shared(written);
  ASSIGN_OR_RETURN(Tensor tensor, TensorOf(name, shared, dtype));
  if (std::cmp_equal(shared.itemsize(), SizeOf(dtype)) &&
      TakeStrides(tensor, shared.stride_ptr(), use))
    return tensor;
  return Invalid("%s must be row-major, got strides (%s)", name,
                 absl::StrJoin(shared.stride_ptr(), shared.stride_ptr() + tensor.rank, ", "));
}

absl::StatusOr<nb::object> PyArrays::Make(const Array* like, std::string_view name, Tensor& shape) {
  const nb::gil_scoped_acquire held;
  const Torch* const torch = like != nullptr ? Torch::Of(*like) : nullptr;
  if (nb::object tensor = torch != nullptr ? MakeTensor(*torch, *like, shape) : nb::object())
    return tensor;
  const nb::tuple sizes = shape.rank == 2 ? nb::make_tuple(shape.rows(), shape.columns())
                                          : nb::make_tuple(shape.rows());
  nb::object array = Helper("empty_like", like != nullptr ? *like : nb::none(), sizes,
                            kernels::NameOf(shape.dtype));
  if (array.is_none()) {
    ASSIGN_OR_RETURN(shape, kernels::Allocate(shape, DeviceOf(name, *like)));
    return nb::make_tuple(*like, Lend(shape));
  }
  shape = OrRaise(View(name, array, Use::kWrite));
  return array;
}

nb::object PyArrays::Finished(const Array& made) {
  return PyTuple_CheckExact(made.ptr()) ? Helper("adopt", nb::object(made[0]), nb::object(made[1]))
                                        : made;
}

Stream PyArrays::StreamOf(nb::handle array, Device gpu) {
  // Python may change threads in an import, which a static's own lock would not survive.
  static PyObject* stream_of = nullptr;
  if (stream_of == nullptr) stream_of = HelperNamed("stream_of").release().ptr();
  return ToStream(nb::cast<uintptr_t>(CallPython(stream_of, array, gpu.cuda_ordinal)));
}

Device PyArrays::DeviceOf(std::string_view name, nb::handle array) {
  return {nb::cast<int>(Helper("gpu_of", name, array))};
}

nb::object PyArrays::NameOfDType(nb::handle dtype) { return Helper("dtype_name", dtype); }

nb::tuple PyArrays::Lend(const Tensor& tensor) {
  const nb::capsule owner(new std::shared_ptr<void>(tensor.owner), [](void* held) noexcept {
    delete static_cast<std::shared_ptr<void>*>(held);
  });
  const std::array shape = {static_cast<size_t>(tensor.rows()),
                            static_cast<size_t>(tensor.columns())};
  // NumPy's DLPack knows neither of these.
  const nb::dlpack::dtype dtype = tensor.dtype == DType::kBfloat16 ? nb::dtype<int16_t>()
                                  : tensor.dtype == DType::kFloat8 ? nb::dtype<uint8_t>()
                                                                   : InDlpack(tensor.dtype);
  const nb::ndarray<nb::array_api> array(
      tensor.data, tensor.rank, shape.data(), owner, nullptr, dtype,
      tensor.device.is_cuda() ? nb::device::cuda::value : nb::device::cpu::value,
      std::max(tensor.device.cuda_ordinal, 0));
  return nb::make_tuple(array, kernels::NameOf(tensor.dtype));
}

}  // namespace moeroute::python
