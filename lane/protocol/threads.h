// Copies of memory that another process or device may have just written.
#pragma once

#include <cstdint>
#include <cstring>

#include "kernels/element.h"

// Whether a kernel unrolls the next loop.
#ifdef __CUDA_ARCH__
#define MOEROUTE_UNROLLED _Pragma("unroll")
#define MOEROUTE_ROLLED _Pragma("unroll 1")
#else
#define MOEROUTE_UNROLLED
#define MOEROUTE_ROLLED
#endif

namespace moeroute::lane {

// An array to copy from.
struct Rows {
  const char* data = nullptr;
  int64_t stride_bytes = 0;
  DType ids = DType::kNone;  // Of dense ids, which a copy widens to int64.
};

// The threads that share a copy: whole warps of a kernel, or one thread of the host. Each calls.
struct Threads {
  // Those that take `rows` of `total` from `first` on. The others get an idle one.
  MOEROUTE_SHARED Threads Share(int32_t first, int32_t rows, int32_t total) const {
    if (count == 1 || rows == total) return *this;
    const uint32_t warps = count / 32;
    const uint32_t begin = warps * first / total * 32;
    const uint32_t end = kernels::CeilDiv<uint32_t>(warps * (first + rows), total) * 32;
    return {index - begin, rows > 0 ? end - begin : 0};
  }
  MOEROUTE_SHARED bool idle() const { return index >= count; }

  // If `divided`, these are an eighth of the warps and the others, so that a short copy and a long
  // one need not wait for each other. Either may be idle.
  MOEROUTE_SHARED Threads Few(bool divided) const {
    return divided && count > 32 ? Threads{index - (count - Eighth()), Eighth()} : *this;
  }
  MOEROUTE_SHARED Threads Most(bool divided) const {
    return divided && count > 32 ? Threads{index, count - Eighth()} : *this;
  }
  MOEROUTE_SHARED uint32_t Eighth() const { return kernels::CeilDiv<uint32_t>(count, 8 * 32) * 32; }

  template <class Body>
  MOEROUTE_SHARED void ForEach(int32_t size, Body body) const {
    MOEROUTE_ROLLED
    for (int32_t at = index; at < size; at += count) body(at);
  }

  // Into dense rows, of at most 2 GiB.
  MOEROUTE_SHARED void Copy(const Rows& from, int32_t rows, int32_t row_bytes, char* to) const {
    if (from.ids != DType::kNone) {
      const kernels::Integers ids = {const_cast<char*>(from.data), from.ids};
      ForEach(rows * (row_bytes / 8),
              [&](int32_t i) { reinterpret_cast<int64_t*>(to)[i] = ids[i]; });
    } else if (from.stride_bytes == row_bytes) {
      CopyBytes(from.data, int64_t{rows} * row_bytes, to);
    } else {
      const uint32_t width = count == 1 ? 1 : 32;  // A warp takes a row.
      const Threads warp = {index % width, width};
      for (int64_t row = index / width; row < rows; row += count / width)
        warp.CopyBytes(from.data + row * from.stride_bytes, row_bytes, to + row * row_bytes);
    }
  }

  // All ones is NaN in every floating-point dtype.
  enum class Filler : uint32_t { kZero = 0, kNan = 0xFFFFFFFF };

  // The first `live` of some dense rows, and the filler for the rest.
  MOEROUTE_SHARED void CopyOrFill(const char* from, int32_t live, int32_t rows, int32_t row_bytes,
                                  char* to, Filler filler = Filler::kZero) const {
    const int64_t bytes = int64_t{live} * row_bytes;
    if (live > 0) CopyBytes(from, bytes, to);
    if (live < rows)
      Fill(int64_t{rows} * row_bytes - bytes, to + bytes, static_cast<uint32_t>(filler));
  }

  MOEROUTE_SHARED void CopyBytes(const char* from, int64_t bytes, char* to) const {
#ifdef __CUDA_ARCH__
    if (Aligned(from, bytes, to)) return CopyIn<uint4, 8>(from, bytes, to);
    CopyIn<uint8_t, 2>(from, bytes, to);
#else
    if (bytes > 0) std::memcpy(to, from, bytes);
#endif
  }

  MOEROUTE_SHARED void Fill(int64_t bytes, char* to, uint32_t bits) const {
#ifdef __CUDA_ARCH__
    const uint32_t wide = Aligned(to, bytes, to) ? bytes / sizeof(uint4) : 0;
#pragma unroll 1
    for (uint32_t at = index; at < wide; at += count)
      reinterpret_cast<uint4*>(to)[at] = {bits, bits, bits, bits};
#pragma unroll 1
    for (uint32_t at = index; wide == 0 && at < bytes; at += count)
      to[at] = static_cast<char>(bits);
#else
    std::memset(to, static_cast<uint8_t>(bits), bytes);
#endif
  }

#ifdef __CUDACC__
  static __device__ Threads OfBlock() { return {threadIdx.x, blockDim.x}; }
  static __device__ Threads OfGrid() {
    return {blockIdx.x * blockDim.x + threadIdx.x, gridDim.x * blockDim.x};
  }

  static __device__ __forceinline__ bool Aligned(const char* from, int64_t bytes, const char* to) {
    return (reinterpret_cast<uintptr_t>(from) | reinterpret_cast<uintptr_t>(to) | bytes) % 16 == 0;
  }

  template <class Unit, int kAtOnce>
  __device__ __forceinline__ void CopyIn(const char* from, int64_t bytes, char* to) const {
    const uint32_t size = bytes / sizeof(Unit);
#pragma unroll 1
    for (uint32_t first = index; first < size; first += kAtOnce * count) {
      Unit units[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const uint32_t at = first + i * count;
        if (at < size) units[i] = __ldcv(reinterpret_cast<const Unit*>(from) + at);
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const uint32_t at = first + i * count;
        if (at < size) reinterpret_cast<Unit*>(to)[at] = units[i];
      }
    }
  }
#endif

  uint32_t index = 0;
  uint32_t count = 1;
};

}  // namespace moeroute::lane
