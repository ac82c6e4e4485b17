#include "tests/reference/values.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace moeroute::test {

namespace {

double Float8Of(uint8_t code) {
  const int exponent = code >> 3 & 15;
  const double magnitude =
      exponent == 0 ? std::ldexp(code & 7, -9) : std::ldexp(8 + (code & 7), exponent - 10);
  return (code & 0x7F) == 0x7F ? NAN : code >= 0x80 ? -magnitude : magnitude;
}

}  // namespace

float Rounded(DType dtype, float value) {
  if (dtype == DType::kFloat8 && value != 0) {
    const double step = std::ldexp(1.0, std::max(std::ilogb(value), -6) - 3);
    return static_cast<float>(std::clamp(std::nearbyint(value / step) * step, -448.0, 448.0));
  }
  if (dtype == DType::kFloat16) return static_cast<float>(static_cast<_Float16>(value));
  if (dtype != DType::kBfloat16 || !std::isfinite(value) || value == 0) return value;
  const double step = std::ldexp(1.0, std::max(std::ilogb(value), -126) - 7);
  return static_cast<float>(std::nearbyint(value / step) * step);
}

double At(const Tensor& tensor, int64_t row, int64_t column) {
  const int64_t i = row * tensor.stride() + column;
  switch (tensor.dtype) {
    case DType::kFloat32: return tensor.as<float>()[i];
    case DType::kFloat16: return static_cast<double>(tensor.as<_Float16>()[i]);
    case DType::kBfloat16: return std::bit_cast<float>(uint32_t{tensor.as<uint16_t>()[i]} << 16);
    case DType::kInt32: return tensor.as<int32_t>()[i];
    case DType::kUint32: return tensor.as<int32_t>()[i] == -1 ? -1.0 : tensor.as<uint32_t>()[i];
    case DType::kInt64: return static_cast<double>(tensor.as<int64_t>()[i]);
    case DType::kInt16: return tensor.as<int16_t>()[i];
    case DType::kUint16: return tensor.as<uint16_t>()[i];
    case DType::kFloat8: return Float8Of(tensor.as<uint8_t>()[i]);
    default: return tensor.as<uint8_t>()[i];
  }
}

void Set(const Tensor& tensor, int64_t row, int64_t column, double value) {
  const int64_t i = row * tensor.stride() + column;
  const float real = Rounded(tensor.dtype, static_cast<float>(value));
  switch (tensor.dtype) {
    case DType::kFloat32: tensor.as<float>()[i] = real; break;
    case DType::kFloat16: tensor.as<_Float16>()[i] = static_cast<_Float16>(real); break;
    case DType::kBfloat16: tensor.as<uint16_t>()[i] = std::bit_cast<uint32_t>(real) >> 16; break;
    case DType::kInt32:
    case DType::kUint32: tensor.as<uint32_t>()[i] = static_cast<int64_t>(value); break;
    case DType::kInt64: tensor.as<int64_t>()[i] = static_cast<int64_t>(value); break;
    case DType::kInt16:
    case DType::kUint16: tensor.as<uint16_t>()[i] = static_cast<int64_t>(value); break;
    default: tensor.as<uint8_t>()[i] = static_cast<int64_t>(value);
  }
}

Values ValuesOf(const Tensor& tensor) {
  Values values;
  values.reserve(tensor.size());
  for (int64_t row = 0; row < tensor.rows(); ++row) {
    for (int64_t column = 0; column < tensor.columns(); ++column) {
      values.push_back(At(tensor, row, column));
    }
  }
  return values;
}

Tensor VectorOf(const Values& values, DType dtype) {
  auto bytes = std::make_shared<std::vector<char>>(values.size() * SizeOf(dtype));
  Tensor tensor = Tensor::Vector(dtype, std::ssize(values), bytes->data());
  tensor.owner = bytes;
  for (int64_t i = 0; i < tensor.size(); ++i) Set(tensor, i, 0, values[i]);
  return tensor;
}

Tensor MatrixOf(int64_t columns, const Values& values, DType dtype) {
  Tensor tensor = VectorOf(values, dtype);
  tensor.rank = 2;
  tensor.shape = {std::ssize(values) / columns, columns};
  return tensor;
}

}  // namespace moeroute::test
