// Scalar helpers that the CPU and CUDA back ends share.
#pragma once

#include <bit>
#include <cstdint>
#include <cstring>

#include "kernels/dtype.h"

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#define MOEROUTE_SHARED __host__ __device__ __forceinline__
#else
#define MOEROUTE_SHARED inline
#endif

// Keeps the code for a rare case out of the common one's way.
#define MOEROUTE_RARELY(condition) __builtin_expect(static_cast<bool>(condition), false)
#define MOEROUTE_MOSTLY(condition) __builtin_expect(static_cast<bool>(condition), true)

namespace moeroute::kernels {

template <class To, class From>
MOEROUTE_SHARED To BitsAs(From from) {
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof(to));
  return to;
}

template <class T>
MOEROUTE_SHARED constexpr T CeilDiv(T a, T b) {
  return (a + b - 1) / b;
}

// Unlike std::clamp it takes no references, which would put CUDA's registers in memory.
template <class T>
MOEROUTE_SHARED T Clamp(T x, T low, T high) {
  const T raised = x < low ? low : x;
  return raised < high ? raised : high;
}

MOEROUTE_SHARED bool IsFinite(float x) { return (BitsAs<uint32_t>(x) << 1) < 0xFF000000U; }

MOEROUTE_SHARED float WidenBfloat16(uint16_t bits) { return BitsAs<float>(uint32_t{bits} << 16); }

#ifdef __CUDACC__
MOEROUTE_SHARED float WidenFloat16(uint16_t bits) { return __half2float(__ushort_as_half(bits)); }
MOEROUTE_SHARED float RoundToFloat16(float x) { return __half2float(__float2half_rn(x)); }
MOEROUTE_SHARED float RoundToBfloat16(float x) { return __bfloat162float(__float2bfloat16_rn(x)); }
#else
inline float WidenFloat16(uint16_t bits) { return static_cast<float>(BitsAs<_Float16>(bits)); }
inline float RoundToFloat16(float x) { return static_cast<float>(static_cast<_Float16>(x)); }
inline float RoundToBfloat16(float x) {
  const auto bits = BitsAs<uint32_t>(x);
  return x != x ? x : BitsAs<float>((bits + 0x7FFF + ((bits >> 16) & 1)) & 0xFFFF0000U);
}
#endif

// The value of `dtype` nearest to x, ties to even.
MOEROUTE_SHARED float RoundTo(DType dtype, float x) {
  if (dtype == DType::kFloat32) return x;
  return dtype == DType::kFloat16 ? RoundToFloat16(x) : RoundToBfloat16(x);
}

// An array of float32, float16 or bfloat16.
struct Floats {
  MOEROUTE_SHARED float operator[](int64_t i) const {
    if (dtype == DType::kFloat32) return static_cast<const float*>(data)[i];
    const uint16_t bits = static_cast<const uint16_t*>(data)[i];
    return dtype == DType::kFloat16 ? WidenFloat16(bits) : WidenBfloat16(bits);
  }

  const void* data = nullptr;
  DType dtype = DType::kFloat32;
};

// An array of int32, uint32 or int64. All ones is -1 in each.
//
// Another process may be writing it, so reads are volatile: the compiler must not fetch a value
// again after it has been checked.
struct Integers {
  MOEROUTE_SHARED int64_t operator[](int64_t i) const {
    if (dtype == DType::kInt64) return static_cast<const volatile int64_t*>(data)[i];
    const int32_t bits = static_cast<const volatile int32_t*>(data)[i];
    return dtype == DType::kUint32 && bits != -1 ? int64_t{static_cast<uint32_t>(bits)} : bits;
  }

  // Element i if it lies in [0, limit), else -1.
  MOEROUTE_SHARED int32_t Below(int32_t limit, int64_t i) const {
    const int64_t value = (*this)[i];
    return static_cast<uint64_t>(value) < static_cast<uint64_t>(limit) ? static_cast<int32_t>(value)
                                                                       : -1;
  }

  // The same for an array that may also be of uint8, int16 or uint16. `limit` is below 2^15.
  MOEROUTE_SHARED int32_t NarrowBelow(int32_t limit, int64_t i) const {
    if (dtype < DType::kUint8) return Below(limit, i);
    const int32_t value = dtype == DType::kUint8 ? static_cast<const volatile uint8_t*>(data)[i]
                                                 : static_cast<const volatile uint16_t*>(data)[i];
    return value < limit ? value : -1;
  }

  MOEROUTE_SHARED void Set(int32_t i, int32_t value) const {
    if (dtype == DType::kInt64) {
      static_cast<int64_t*>(data)[i] = value;
    } else {
      static_cast<int32_t*>(data)[i] = value;
    }
  }

  void* data = nullptr;
  DType dtype = DType::kInt32;
};

// Divides non-negative int32 values by a fixed positive one, with a multiplication and a shift.
class Divisor {
 public:
  Divisor() = default;
  explicit Divisor(int64_t value)
      : value_(static_cast<int32_t>(value)),
        shift_(31 + std::bit_width(static_cast<uint64_t>(value - 1))),
        multiplier_(CeilDiv<uint64_t>(uint64_t{1} << shift_, value)) {}

  MOEROUTE_SHARED int32_t value() const { return value_; }
  MOEROUTE_SHARED int32_t Floor(int32_t n) const {
    return static_cast<int32_t>((uint64_t{multiplier_} * static_cast<uint32_t>(n)) >> shift_);
  }
  MOEROUTE_SHARED int32_t Ceil(int32_t n) const { return n == 0 ? 0 : Floor(n - 1) + 1; }

 private:
  int32_t value_ = 1;
  int32_t shift_ = 31;
  uint32_t multiplier_ = 1U << 31;
};

// What a merged lane says of each row of a step.
enum class RowState : uint8_t {
  kLive,
  kReplayed,  // Its source has given replay_ids.
  kDead,      // It gets ids -1 and weights 0.
  kLost,      // Its source is missing, so it gets ids -1 and NaN.
};

// Back ends make different NaNs, and this is the one that they write.
MOEROUTE_SHARED float PlainNan() { return BitsAs<float>(0x7FC00000); }
MOEROUTE_SHARED float WithPlainNan(float x) { return x == x ? x : PlainNan(); }

// How many of `rows` are live, given an optional count in the device's memory.
MOEROUTE_SHARED int32_t LiveRows(const volatile int32_t* live_rows, int32_t rows) {
  if (live_rows == nullptr) return rows;
  return Clamp<int32_t>(*live_rows, 0, rows);
}

}  // namespace moeroute::kernels
