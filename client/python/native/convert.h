// Python values to and from an operator's fields. Needs the GIL.
#pragma once

#include "client/python/native/py_arrays.h"

namespace moeroute::python {

// Throws the Python exception that stands for a failure.
void Raise(const absl::Status& status);

template <class T>
T OrRaise(absl::StatusOr<T> result) {
  Raise(result.status());
  return *std::move(result);
}

inline Stream ToStream(uintptr_t handle) {
  return reinterpret_cast<Stream>(handle);  // NOLINT(performance-no-int-to-ptr): as torch gives it.
}

// Each raises for a value that breaks its rule, and names the argument.
int64_t ToInt(std::string_view name, nb::handle value);
double ToNumber(std::string_view name, nb::handle value);
int32_t ToEnumerator(std::string_view name, kernels::Names names, nb::handle value);
// `name` may be a dtype of NumPy or torch.
DType ToDType(std::string_view field, nb::handle name);

// A call whose arguments are keyed by field name. None leaves the default, and the fields "a.b" may
// be in a dict "a". The argument "like" is as in GiveLike().
class PyCall : public Call<PyArrays> {
 public:
  PyCall(std::string_view operation, const nb::dict& arguments);
  explicit PyCall(const nb::dict& arguments) : PyCall("Route", arguments) {}

  Route& route() { return std::get<Route>(op()); }
  // options(), for a call that Outputs() is to follow.
  CallOptions OptionsToRun();
  // Those that were given or made, by name. Waits for them if their library's stream is unknown.
  nb::dict Outputs();

 private:
  void Set(const kernels::Field& field, nb::handle value);

  Device unordered_on_;
};

// An operator's fields, each as (name, role, its type in a torch schema, default).
nb::list DescribeFields(std::string_view operation);

// The members of a RouterConfig by name. An enumerator is its name, or None if not given.
nb::dict FromConfig(const RouterConfig& config);

}  // namespace moeroute::python
