#include "kernels/tensor.h"

#include <absl/strings/str_cat.h>

#include "kernels/names.h"

namespace moeroute {

std::string Device::ToString() const {
  return is_cuda() ? absl::StrCat("cuda:", cuda_ordinal) : "cpu";
}

Tensor Tensor::Vector(DType dtype, int64_t size, const void* data, Device device) {
  return {.dtype = dtype,
          .rank = 1,
          .shape = {size, 0},
          .data = const_cast<void*>(data),
          .device = device};
}

Tensor Tensor::Matrix(DType dtype, int64_t rows, int64_t columns, const void* data, Device device) {
  return {.dtype = dtype,
          .rank = 2,
          .shape = {rows, columns},
          .data = const_cast<void*>(data),
          .device = device};
}

std::string Tensor::ToString() const {
  if (!given()) return "nothing";
  return absl::StrCat(kernels::NameOf(dtype), " [", shape[0],
                      rank == 2 ? absl::StrCat(", ", shape[1]) : "", "]");
}

}  // namespace moeroute
