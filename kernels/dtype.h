#pragma once

#include <cstdint>

namespace moeroute {

// The type of a tensor's elements. kNone marks a tensor that was not given.
enum class DType : int32_t {
  kNone = -1,
  kFloat32,
  kFloat16,
  kBfloat16,
  kInt32,
  kUint32,
  kInt64,
  kUint8,
  kBool,  // One byte.
};

constexpr int SizeOf(DType dtype) {
  switch (dtype) {
    case DType::kInt64: return 8;
    case DType::kFloat32:
    case DType::kInt32:
    case DType::kUint32: return 4;
    case DType::kFloat16:
    case DType::kBfloat16: return 2;
    default: return 1;
  }
}

}  // namespace moeroute
