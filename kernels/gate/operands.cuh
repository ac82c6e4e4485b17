// How each dtype reaches the tensor cores. A lane holds a row's columns eight at a time: a piece.
// Which of them go into which instruction is the same for weights and tokens, and never changes.
#pragma once

#include "kernels/element.h"
#include "kernels/gate/instructions.cuh"

namespace moeroute::kernels {

inline constexpr int kPieceColumns = 8;

// Eight elements from `first` on, of which `count` are in the row and the rest are zeros. If
// `kAligned`, that is none or all, and they start at a multiple of 16 bytes.
template <bool kAligned, class Element>
__device__ __forceinline__ auto LoadPiece(const void* data, int64_t first, int count) {
  struct alignas(16) Elements {
    Element at[kPieceColumns];
  } piece = {};
  const Element* const from = static_cast<const Element*>(data) + first;
  if constexpr (kAligned) {
    uint4 words[sizeof(piece) / 16] = {};
#pragma unroll
    for (int i = 0; i < sizeof(piece) / 16; ++i) {
      if (count > 0) words[i] = reinterpret_cast<const uint4*>(from)[i];
    }
    memcpy(&piece, words, sizeof(piece));
  } else {
#pragma unroll
    for (int i = 0; i < kPieceColumns; ++i) {
      if (i < count) piece.at[i] = from[i];
    }
  }
  return piece;
}

// Weights and tokens of one 16-bit dtype.
template <DType kType>
struct NarrowOperands {
  using Piece = uint4;
  using Tokens = NarrowOperands;

  template <bool kAligned>
  static __device__ __forceinline__ Piece Load(const Floats& array, int64_t first, int count) {
    return BitsAs<uint4>(LoadPiece<kAligned, uint16_t>(array.data, first, count));
  }

  // Hopper's other kernel gives each instruction 16 neighbouring columns, so this one must too.
  // Their order within the instruction makes no difference.
  static __device__ __forceinline__ Piece Arranged(const Piece& piece) {
#if __CUDA_ARCH__ == 900
    const bool early = Lane() % 4 < 2;
    const uint32_t x = __shfl_xor_sync(kAllLanes, early ? piece.z : piece.x, 2);
    const uint32_t y = __shfl_xor_sync(kAllLanes, early ? piece.w : piece.y, 2);
    return early ? Piece{piece.x, piece.y, x, y} : Piece{x, y, piece.z, piece.w};
#else
    return piece;
#endif
  }

  static __device__ __forceinline__ void Multiply(float4& sums, const Piece& upper,
                                                  const Piece& lower, const Piece& token) {
    MultiplyAdd<kType>(sums, {upper.x, upper.y}, {lower.x, lower.y}, {token.x, token.y});
    MultiplyAdd<kType>(sums, {upper.z, upper.w}, {lower.z, lower.w}, {token.z, token.w});
  }
};

// float32 weights, each as the sum of three bfloat16 ones, and bfloat16 tokens.
struct SplitOperands {
  struct Piece {
    uint4 early;
    uint4 late;
  };
  using Tokens = NarrowOperands<DType::kBfloat16>;

  template <bool kAligned>
  static __device__ __forceinline__ Piece Load(const Floats& array, int64_t first, int count) {
    return BitsAs<Piece>(LoadPiece<kAligned, float>(array.data, first, count));
  }

  static __device__ __forceinline__ Piece Arranged(const Piece& piece) {
    const auto [a, b] = piece;
    const uint4 low = Tokens::Arranged({a.x, a.y, b.x, b.y});
    const uint4 high = Tokens::Arranged({a.z, a.w, b.z, b.w});
    return {{low.x, low.y, high.x, high.y}, {low.z, low.w, high.z, high.w}};
  }

  static __device__ __forceinline__ void Multiply(float4& sums, const Piece& upper,
                                                  const Piece& lower, const uint4& token) {
    MultiplyTerms(sums, upper.early, lower.early, {token.x, token.y});
    MultiplyTerms(sums, upper.late, lower.late, {token.z, token.w});
  }

 private:
  static __device__ __forceinline__ void MultiplyTerms(float4& sums, uint4 upper, uint4 lower,
                                                       uint2 token) {
    const Terms a = TermsOf({upper.x, upper.y}), b = TermsOf({upper.z, upper.w});
    const Terms c = TermsOf({lower.x, lower.y}), d = TermsOf({lower.z, lower.w});
#pragma unroll
    for (int i = 0; i < Terms::kCount; ++i)
      MultiplyAdd<DType::kBfloat16>(sums, {a.at[i], b.at[i]}, {c.at[i], d.at[i]}, token);
  }
};

// float32 weights, and other tokens. Each value is the sum of two TF32 ones, which keeps 22
// of its 24 bits, and the product of the two small parts is left out.
struct WideOperands {
  struct Piece {
    float at[kPieceColumns];
  };
  using Tokens = WideOperands;

  template <bool kAligned>
  static __device__ __forceinline__ Piece Load(const Floats& array, int64_t first, int count) {
    if (array.dtype == DType::kFloat32)
      return BitsAs<Piece>(LoadPiece<kAligned, float>(array.data, first, count));
    const auto narrow = LoadPiece<kAligned, uint16_t>(array.data, first, count);
    Piece piece;
#pragma unroll
    for (int i = 0; i < kPieceColumns; ++i) piece.at[i] = WidenFloat16(narrow.at[i]);
    return piece;
  }

  static __device__ __forceinline__ Piece Arranged(const Piece& piece) { return piece; }

  static __device__ __forceinline__ void Multiply(float4& sums, const Piece& upper,
                                                  const Piece& lower, const Piece& token) {
#pragma unroll
    for (int i = 0; i < kPieceColumns; i += 2) {
      const Pair a = Split(upper, i), b = Split(lower, i), x = Split(token, i);
      MultiplyAdd<DType::kFloat32>(sums, a.small, b.small, x.large);
      MultiplyAdd<DType::kFloat32>(sums, a.large, b.large, x.small);
      MultiplyAdd<DType::kFloat32>(sums, a.large, b.large, x.large);
    }
  }

 private:
  struct Pair {
    uint2 large;
    uint2 small;
  };

  static __device__ __forceinline__ Pair Split(const Piece& piece, int first) {
    const auto large = [](float x) { return (BitsAs<uint32_t>(x) + 0x1000) & 0xFFFFE000; };
    const auto small = [&](float x) { return BitsAs<uint32_t>(x - BitsAs<float>(large(x))); };
    const float x = piece.at[first], y = piece.at[first + 1];
    return {{large(x), large(y)}, {small(x), small(y)}};
  }
};

}  // namespace moeroute::kernels
