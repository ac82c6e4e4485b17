#pragma once

#include <cstdint>

// Each dtype's enumerator, its name in NumPy and torch, its bytes, and its type code in DLPack. The
// order is that of DType in routing.proto.
#define MOEROUTE_DTYPES(X)           \
  X(kFloat32, "float32", 4, 2)       \
  X(kFloat16, "float16", 2, 2)       \
  X(kBfloat16, "bfloat16", 2, 4)     \
  X(kInt32, "int32", 4, 0)           \
  X(kUint32, "uint32", 4, 1)         \
  X(kInt64, "int64", 8, 0)           \
  X(kUint8, "uint8", 1, 1)           \
  X(kBool, "bool", 1, 6)             \
  X(kFloat8, "float8_e4m3fn", 1, 10) \
  X(kInt16, "int16", 2, 0)           \
  X(kUint16, "uint16", 2, 1)

namespace moeroute {

// The type of a tensor's elements. kNone marks a tensor that was not given.
#define MOEROUTE_ENUMERATOR(enumerator, ...) enumerator,
enum class DType : int32_t { kNone = -1, MOEROUTE_DTYPES(MOEROUTE_ENUMERATOR) };
#undef MOEROUTE_ENUMERATOR

constexpr int SizeOf(DType dtype) {
#define MOEROUTE_SIZE(enumerator, name, bytes, code) \
  if (dtype == DType::enumerator) return bytes;
  MOEROUTE_DTYPES(MOEROUTE_SIZE)
#undef MOEROUTE_SIZE
  return 1;
}

}  // namespace moeroute
