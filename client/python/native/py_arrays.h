// Arrays that are Python objects, as call.h takes them. A failure may also be a Python exception.
#pragma once

#include <nanobind/nanobind.h>

#include "client/python/native/call.h"

namespace moeroute::python {

namespace nb = nanobind;

// Only Make() may be called without the GIL. A view keeps its array's memory alive.
struct PyArrays {
  using Array = nb::object;

  static absl::StatusOr<Tensor> View(std::string_view name, nb::handle array, Use use);
  // By NumPy, without `like`.
  static absl::StatusOr<Array> Make(const Array* like, std::string_view name, Tensor& shape);
  static Stream StreamOf(nb::handle array, Device gpu);

  // The array for the caller, once the call has written what Make() gave.
  static Array Finished(const Array& made);
  static Device DeviceOf(std::string_view name, nb::handle array);
  // Takes a name, or a dtype of NumPy or torch.
  static nb::object NameOfDType(nb::handle dtype);
  // (an object with __dlpack__, the name of its dtype), for arrays.view_of(). bfloat16 goes as
  // int16.
  static nb::tuple Lend(const Tensor& tensor);
};

}  // namespace moeroute::python
