// Host tensors from and to plain numbers. Shares no code with the kernels.
#pragma once

#include <cstdint>
#include <vector>

#include "kernels/tensor.h"

namespace moeroute::test {

using Values = std::vector<double>;

// The nearest value of a float dtype, ties to even.
float Rounded(DType dtype, float value);

// In uint32, all ones reads as -1.
double At(const Tensor& tensor, int64_t row, int64_t column = 0);
// For float8 it takes the bits.
void Set(const Tensor& tensor, int64_t row, int64_t column, double value);
Values ValuesOf(const Tensor& tensor);

Tensor VectorOf(const Values& values, DType dtype = DType::kFloat32);
Tensor MatrixOf(int64_t columns, const Values& values, DType dtype = DType::kFloat32);
inline Tensor RowOf(const Values& values, DType dtype = DType::kFloat32) {
  return MatrixOf(std::ssize(values), values, dtype);
}

}  // namespace moeroute::test
