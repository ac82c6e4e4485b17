#include "client/python/convert.h"

#include <absl/functional/overload.h>
#include <absl/strings/str_join.h>
#include <absl/strings/strip.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include <algorithm>

namespace moeroute::python {
namespace {

using kernels::EnumPointer;
using kernels::Field;
using Array = nb::ndarray<nb::ro>;

PyObject* ExceptionFor(absl::StatusCode code) {
  using enum absl::StatusCode;
  switch (code) {
    case kInvalidArgument:
    case kOutOfRange:
    case kNotFound:
    case kResourceExhausted: return PyExc_ValueError;
    case kUnavailable: return PyExc_ConnectionError;
    case kDeadlineExceeded: return PyExc_TimeoutError;
    case kPermissionDenied: return PyExc_PermissionError;
    case kAlreadyExists: return PyExc_FileExistsError;
    default: return PyExc_RuntimeError;
  }
}

void Refuse(std::string_view name, std::string_view rule, nb::handle value) {
  Raise(Invalid("%s must be %s, got %s", name, rule,
                std::string(nb::repr(value).c_str()).substr(0, 80)));
}

int32_t ToEnumerator(std::string_view name, kernels::Names names, nb::handle value) {
  std::string_view text;
  int64_t number = -1;
  if (nb::try_cast(value, text)) {
    number = std::ranges::find(names, text) - names.begin();
  } else {
    nb::try_cast(value, number);  // As vLLM passes scoring_func.
  }
  if (number < 0 || number >= std::ssize(names)) {
    Refuse(name, absl::StrCat("one of (", absl::StrJoin(names, ", "), ")"), value);
  }
  return static_cast<int32_t>(number);
}

void SetField(const Field& field, nb::handle value) {
  const auto convert = [&](auto* member, std::string_view rule) {
    if (!nb::try_cast(value, *member)) Refuse(field.name, rule, value);
  };
  std::visit(
      absl::Overload{
          [&](Tensor* member) {
            *member = ToTensor(field.name, value, field.role == kernels::Role::kOutput);
          },
          [&](int64_t* member) { convert(member, "a 64-bit integer"); },
          [&](double* member) { convert(member, "a number"); },
          [&](bool* member) {
            *member = value.equal(nb::bool_(true));
            if (!*member && !value.equal(nb::bool_(false)))
              Refuse(field.name, "True or False", value);
          },
          [&](EnumPointer member) { member.Set(ToEnumerator(field.name, member.names, value)); }},
      field.value);
}

}  // namespace

void Raise(const absl::Status& status) {
  if (status.ok()) return;
  const std::string text(status.message());
  const nb::object message = nb::steal(
      PyUnicode_DecodeUTF8(text.data(), static_cast<Py_ssize_t>(text.size()), "backslashreplace"));
  PyErr_SetObject(ExceptionFor(status.code()), message.ptr());
  throw nb::python_error();
}

DType ToDType(std::string_view field, nb::handle name) {
  return static_cast<DType>(ToEnumerator(field, kernels::NamesOf(DType()), name));
}

Tensor ToTensor(std::string_view name, nb::handle array, bool writable) {
  const nb::object source = array[0];
  Tensor tensor = {.dtype = ToDType(absl::StrCat(name, ".dtype"), array[1])};
  auto view = std::make_shared<Array>();
  nb::ndarray<> written;
  if (writable ? !nb::try_cast(source, written, false) : !nb::try_cast(source, *view, false)) {
    Raise(Invalid("%s must be %s array that DLPack can share, got one that is not", name,
                  writable ? "a writable" : "an"));
  }
  if (writable) *view = Array(written);
  tensor.rank = static_cast<int>(view->ndim());
  if (tensor.rank != 1 && tensor.rank != 2) {
    Raise(Invalid("%s must have 1 or 2 dimensions, got %d", name, tensor.rank));
  }
  std::copy_n(view->shape_ptr(), tensor.rank, tensor.shape.begin());
  if (tensor.rows() > 1 && tensor.size() > 0) tensor.row_stride = view->stride(0);
  if (static_cast<int>(view->itemsize()) != SizeOf(tensor.dtype) ||
      (tensor.size() > 0 && ((tensor.rows() > 1 && tensor.row_stride <= 0) ||
                             (tensor.columns() > 1 && view->stride(1) != 1)))) {
    Raise(Invalid("%s must be row-major, got strides (%s)", name,
                  absl::StrJoin(view->stride_ptr(), view->stride_ptr() + tensor.rank, ", ")));
  }
  if (view->device_type() == nb::device::cuda::value) {
    tensor.device = Device::Cuda(view->device_id());
  } else if (view->device_type() != nb::device::cpu::value &&
             view->device_type() != nb::device::cuda_host::value) {
    Raise(Invalid("%s must be on the CPU or a CUDA GPU, got DLPack device type %d", name,
                  view->device_type()));
  }
  tensor.data = const_cast<void*>(view->data());
  tensor.owner = std::move(view);
  return tensor;
}

nb::tuple FromTensor(const Tensor& tensor) {
  using Code = nb::dlpack::dtype_code;
  Code code = Code::Int;
  if (tensor.dtype == DType::kFloat32 || tensor.dtype == DType::kFloat16) code = Code::Float;
  if (tensor.dtype == DType::kUint32 || tensor.dtype == DType::kUint8) code = Code::UInt;
  if (tensor.dtype == DType::kBool) code = Code::Bool;
  const nb::capsule owner(new std::shared_ptr<void>(tensor.owner), [](void* held) noexcept {
    delete static_cast<std::shared_ptr<void>*>(held);
  });
  const std::array shape = {static_cast<size_t>(tensor.rows()),
                            static_cast<size_t>(tensor.columns())};
  const nb::ndarray<nb::array_api> array(
      tensor.data, tensor.rank, shape.data(), owner, nullptr,
      {static_cast<uint8_t>(code), static_cast<uint8_t>(8 * SizeOf(tensor.dtype)), 1},
      tensor.device.is_cuda() ? nb::device::cuda::value : nb::device::cpu::value,
      std::max(tensor.device.cuda_ordinal, 0));
  return nb::make_tuple(array, kernels::NameOf(tensor.dtype));
}

kernels::Operator ToOperator(std::string_view name, const nb::dict& values) {
  kernels::Operator op = OrRaise(kernels::OperatorNamed(name));
  const kernels::FieldList fields = kernels::FieldsOf(op);
  for (const auto [key, value] : values) {
    const Field* field = fields.Find(nb::cast<std::string_view>(key));
    if (field == nullptr) Refuse("each argument", absl::StrCat("a field of ", name), key);
    if (!value.is_none()) SetField(*field, value);
  }
  return op;
}

nb::dict FromConfig(const RouterConfig& config) {
  kernels::Operator op = Route{.config = config};
  nb::dict values;
  for (Field& field : kernels::FieldsOf(op)) {
    if (!absl::ConsumePrefix(&field.name, "config.")) continue;
    values[nb::cast(field.name)] =
        std::visit(absl::Overload{[](Tensor*) { return nb::object(nb::none()); },
                                  [](EnumPointer member) {
                                    return member.Get() < 0 ? nb::object(nb::none())
                                                            : nb::cast(member.names[member.Get()]);
                                  },
                                  [](auto* member) { return nb::cast(*member); }},
                   field.value);
  }
  return values;
}

}  // namespace moeroute::python
