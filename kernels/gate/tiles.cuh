// The order of a logit's sum, in every kernel: the tensor cores add up each chunk of 64 columns
// from zero, the chunks of each of eight slices are added in turn, then the slices of each half,
// and then the halves. The hidden size alone says where the slices end. Kernels differ only in who
// adds what.
#pragma once

#include "kernels/cuda/launch.cuh"
#include "kernels/gate/product.h"

namespace moeroute::kernels {

inline constexpr int kChunkColumns = 64;
inline constexpr int kSlices = 8;
inline constexpr int kHalves = 2;

MOEROUTE_SHARED int ChunksASlice(const GateArgs& args) {
  return CeilDiv(args.hidden, kChunkColumns * kSlices);
}

__device__ __forceinline__ void AddTo(float4& sums, const float4& terms) {
  sums = {sums.x + terms.x, sums.y + terms.y, sums.z + terms.z, sums.w + terms.w};
}

// A block's experts and tokens. A fragment is 16 experts by 8 tokens: a quad of sums for each lane.
// A warp has kAcross by kDown fragments, and the block kWarpsAcross by kWarpsDown of those parts.
template <int kAcross_, int kDown_, int kWarpsAcross = 1, int kWarpsDown = 1>
struct Tile {
  static constexpr int kAcross = kAcross_;
  static constexpr int kDown = kDown_;
  static constexpr int kFragments = kAcross * kDown;  // Of a part.
  static constexpr int kParts = kWarpsAcross * kWarpsDown;
  static constexpr int kQuads = kParts * kFragments * kWarpSize;
  static constexpr int kExperts = 16 * kAcross * kWarpsAcross;
  static constexpr int kTokens = 8 * kDown * kWarpsDown;

  // Neighbouring tiles have the same tokens, which are then read from memory once.
  __device__ __forceinline__ Tile(const GateArgs& args, int number) {
    const int across = CeilDiv(args.experts, kExperts);
    first_expert = number % across * kExperts;
    first_token = number / across * kTokens;
  }

  __device__ __forceinline__ int Expert(int part, int across) const {
    return first_expert + (part % kWarpsAcross * kAcross + across) * 16;
  }
  __device__ __forceinline__ int Token(int part, int down) const {
    return first_token + (part / kWarpsAcross * kDown + down) * 8;
  }
  static __device__ __forceinline__ int Quad(int part, int fragment) {
    return (part * kFragments + fragment) * kWarpSize + Lane();
  }

  __device__ __forceinline__ void Write(const GateArgs& args, int quad, float4 sums) const {
    const int lane = quad % kWarpSize;
    const int fragment = quad / kWarpSize % kFragments;
    const int part = quad / kWarpSize / kFragments;
    const int expert = Expert(part, fragment / kDown) + lane / 4;
    const int token = Token(part, fragment % kDown) + lane % 4 * 2;
    WriteLogit(args, token, expert, sums.x);
    WriteLogit(args, token + 1, expert, sums.y);
    WriteLogit(args, token, expert + 8, sums.z);
    WriteLogit(args, token + 1, expert + 8, sums.w);
  }

  int first_expert;
  int first_token;
};

}  // namespace moeroute::kernels
