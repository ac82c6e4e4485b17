// Python values to and from an operator's fields. Needs the GIL.
#pragma once

#include <nanobind/nanobind.h>

#include "kernels/engine/call.h"

namespace moeroute::python {

namespace nb = nanobind;

// Throws the Python exception that stands for a failure.
void Raise(const absl::Status& status);

template <class T>
T OrRaise(absl::StatusOr<T> result) {
  Raise(result.status());
  return *std::move(result);
}

DType ToDType(std::string_view field, nb::handle name);

// `array` is what moeroute._arrays.share() gives. The tensor keeps it alive.
Tensor ToTensor(std::string_view name, nb::handle array, bool writable);

// `values` is keyed by field name. None leaves the default.
kernels::Operator ToOperator(std::string_view name, const nb::dict& values);

// (an object with __dlpack__, the name of its dtype), as ToTensor() takes. bfloat16 goes as int16.
nb::tuple FromTensor(const Tensor& tensor);

// The members of a RouterConfig by name. An enumerator is its name, or None if not given.
nb::dict FromConfig(const RouterConfig& config);

}  // namespace moeroute::python
