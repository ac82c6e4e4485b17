#include "client/python/native/convert.h"

#include <absl/functional/overload.h>
#include <absl/strings/str_join.h>
#include <absl/strings/strip.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include <algorithm>

#include "client/python/native/gil.h"
#include "kernels/cuda/runtime.h"
#include "kernels/printable.h"

namespace moeroute::python {
namespace {

using kernels::EnumPointer;
using kernels::Field;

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

// An enumerator is its name. That of a tensor, or one that is not given, is None.
nb::object ValueOf(const Field& field) {
  return std::visit(absl::Overload{[](Tensor*) { return nb::object(nb::none()); },
                                   [](EnumPointer member) {
                                     return member.Get() < 0 ? nb::object(nb::none())
                                                             : nb::cast(member.names[member.Get()]);
                                   },
                                   [](auto* member) { return nb::cast(*member); }},
                    field.value);
}

// The field "group.name".
const Field* FindIn(const kernels::FieldList& fields, std::string_view group,
                    std::string_view name) {
  const auto* const found = std::ranges::find_if(fields, [&](const Field& field) {
    return field.name.size() == group.size() + 1 + name.size() && field.name.ends_with(name) &&
           field.name.starts_with(group);
  });
  return found != fields.end() ? found : nullptr;
}

}  // namespace

void Raise(const absl::Status& status) {
  if (status.ok()) return;
  const std::string text = Printable(status.message());
  const nb::object message = nb::steal(
      PyUnicode_DecodeUTF8(text.data(), static_cast<Py_ssize_t>(text.size()), "backslashreplace"));
  PyErr_SetObject(ExceptionFor(status.code()), message.ptr());
  throw nb::python_error();
}

int64_t ToInt(std::string_view name, nb::handle value) {
  int64_t number = 0;
  if (!nb::try_cast(value, number)) Refuse(name, "a 64-bit integer", value);
  return number;
}

double ToNumber(std::string_view name, nb::handle value) {
  double number = 0;
  if (!nb::try_cast(value, number)) Refuse(name, "a number", value);
  return number;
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

DType ToDType(std::string_view field, nb::handle name) {
  const nb::object text =
      nb::isinstance<nb::str>(name) ? nb::borrow(name) : PyArrays::NameOfDType(name);
  return static_cast<DType>(ToEnumerator(field, kernels::NamesOf(DType()), text));
}

PyCall::PyCall(std::string_view operation, const nb::dict& arguments)
    : Call(OrRaise(kernels::OperatorNamed(operation))) {
  const auto set = [&](const Field* field, nb::handle key, nb::handle value) {
    if (field == nullptr) Refuse("each argument", absl::StrCat("a field of ", operation), key);
    if (!value.is_none()) Set(*field, value);
  };
  for (const auto [key, value] : arguments) {
    const auto name = nb::cast<std::string_view>(key);
    const Field* const field = fields().Find(name);
    if (field == nullptr && nb::isinstance<nb::dict>(value)) {
      for (const auto [member, inner] : nb::borrow<nb::dict>(value))
        set(FindIn(fields(), name, nb::cast<std::string_view>(member)), member, inner);
    } else if (name != "like" || operation != "Balanced") {
      set(field, key, value);
    } else if (!value.is_none()) {
      GiveLike(nb::borrow(value), {.device = PyArrays::DeviceOf(name, value)});
    }
  }
}

void PyCall::Set(const Field& field, nb::handle value) {
  std::visit(absl::Overload{[&](Tensor*) { Raise(Give(field, nb::borrow(value))); },
                            [&](int64_t* member) { *member = ToInt(field.name, value); },
                            [&](double* member) { *member = ToNumber(field.name, value); },
                            [&](bool* member) {
                              *member = value.equal(nb::bool_(true));
                              if (!*member && !value.equal(nb::bool_(false)))
                                Refuse(field.name, "True or False", value);
                            },
                            [&](EnumPointer member) {
                              member.Set(std::ranges::equal(member.names, kernels::kDTypeNames)
                                             ? static_cast<int32_t>(ToDType(field.name, value))
                                             : ToEnumerator(field.name, member.names, value));
                            }},
             field.value);
}

CallOptions PyCall::OptionsToRun() {
  CallOptions options = this->options();
  if (options.stream == cudaStreamLegacy) unordered_on_ = options.device;
  return options;
}

nb::dict PyCall::Outputs() {
  if (unordered_on_.is_cuda())
    Raise(WithoutGil([&] { return kernels::Synchronize(unordered_on_, cudaStreamLegacy); }));
  nb::dict outputs;
  for (const Field& field : fields()) {
    if (field.role == kernels::Role::kOutput && array(field))
      outputs[nb::cast(absl::StripPrefix(field.name, "out."))] = PyArrays::Finished(array(field));
  }
  return outputs;
}

nb::list DescribeFields(std::string_view operation) {
  // By Role, and by the alternatives of Field::value.
  constexpr std::array kRoles = {"parameter", "input", "input", "constant", "output"};
  constexpr std::array kTypes = {"Tensor", "int", "float", "bool", "str"};
  static_assert(kTypes.size() == std::variant_size_v<decltype(Field::value)>);
  kernels::Operator op = OrRaise(kernels::OperatorNamed(operation));
  nb::list fields;
  for (const Field& field : kernels::FieldsOf(op))
    fields.append(nb::make_tuple(field.name, kRoles.at(static_cast<size_t>(field.role)),
                                 kTypes[field.value.index()], ValueOf(field)));
  return fields;
}

nb::dict FromConfig(const RouterConfig& config) {
  kernels::Operator op = Route{.config = config};
  nb::dict values;
  for (Field& field : kernels::FieldsOf(op)) {
    if (absl::ConsumePrefix(&field.name, "config.")) values[nb::cast(field.name)] = ValueOf(field);
  }
  return values;
}

}  // namespace moeroute::python
