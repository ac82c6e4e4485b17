// Adds up a tile's slices in shared memory, and writes its logits.
#pragma once

#include "kernels/cuda/cluster.cuh"
#include "kernels/gate/tiles.cuh"

namespace moeroute::kernels {

// The tile has kBlocks blocks: one, or a cluster with one for each half or slice. Each of those
// finishes its share of the quads.
template <class T, int kBlocks>
class TileSums {
 public:
  static constexpr int kTileBytes = T::kQuads * sizeof(float4);
  static constexpr int kBytes = kTileBytes + AlignShared(Arrivals::kBytes);
  static constexpr int kSlicesABlock = kSlices / kBlocks;

  // Every thread comes here. Then either it comes to AddAndFinish(), or to Open() and Finish().
  __device__ __forceinline__ explicit TileSums(char* shared)
      : quads_(reinterpret_cast<float4*>(shared)), arrivals_(shared + kTileBytes) {
    if constexpr (kBlocks > 1) OpenToOtherBlocks(arrivals_);
  }

  static __device__ __forceinline__ int Number() { return blockIdx.x / kBlocks; }
  static __device__ __forceinline__ int Block() { return blockIdx.x % kBlocks; }

  __device__ __forceinline__ void Open(int bytes = kTileBytes) const {
    AwaitOtherBlocks();
    if (threadIdx.x == 0) arrivals_.ArriveAndExpect(bytes);
  }

  // One of the block's sums. That is the quickest way only for a few.
  __device__ __forceinline__ void Send(int quad, float4 sums) const {
    arrivals_.Send(quad / kShare, Term(Block(), quad % kShare), sums);
  }

  __device__ __forceinline__ void Finish(const GateArgs& args, const T& tile) const {
    arrivals_.Await(0);
    Write(args, tile, blockDim.x);
  }

  // By a warp for each part, when any others have ended. `add_slice(sums)` is called for each of
  // the block's slices in turn. A cluster needs `room` for a tile, once all warps are past the
  // last.
  template <class AddSlice>
  __device__ __forceinline__ void AddAndFinish(const GateArgs& args, const T& tile, int part,
                                               char* room, AddSlice add_slice) const {
    if constexpr (kBlocks == 1) {
#pragma unroll 1
      for (int half = 0; half < kHalves; ++half) {
        float4 sums[T::kFragments] = {};
        AddSlices<kSlices / kHalves>(sums, add_slice);
#pragma unroll
        for (int i = 0; i < T::kFragments; ++i) {
          if (half > 0) AddTo(sums[i], quads_[T::Quad(part, i)]);
          quads_[T::Quad(part, i)] = sums[i];
        }
      }
      SyncParts();
      Write(args, tile, kThreads);
    } else {
      float4 sums[T::kFragments] = {};
      AddSlices<kSlicesABlock>(sums, add_slice);
      Exchange(part, sums, reinterpret_cast<float4*>(room));
      Write(args, tile, kThreads);
      AwaitOtherBlocks();
    }
  }

 private:
  static_assert(kBlocks == 1 || kBlocks == kHalves || kBlocks == kSlices);
  static constexpr int kShare = T::kQuads / kBlocks;
  static constexpr int kThreads = T::kParts * kWarpSize;

  template <int kCount, class AddSlice>
  static __device__ __forceinline__ void AddSlices(float4 (&sums)[T::kFragments],
                                                   AddSlice& add_slice) {
    if constexpr (kCount == 1) {
      add_slice(sums);
    } else {
#pragma unroll 1
      for (int count = 0; count < kCount; ++count) {
        float4 slice[T::kFragments] = {};
        add_slice(slice);
#pragma unroll
        for (int i = 0; i < T::kFragments; ++i) AddTo(sums[i], slice[i]);
      }
    }
  }

  static __device__ __forceinline__ void SyncParts() {
    asm volatile("bar.sync 1, %0;" ::"n"(kThreads) : "memory");
  }

  // A block's sums of one of this block's quads.
  __device__ __forceinline__ float4* Term(int block, int quad) const {
    return quads_ + block * kShare + quad;
  }

  __device__ __forceinline__ void Exchange(int part, const float4 (&sums)[T::kFragments],
                                           float4* room) const {
    constexpr int kShareBytes = kShare * sizeof(float4);
    Open(kTileBytes - kShareBytes);
    SyncParts();
#pragma unroll
    for (int i = 0; i < T::kFragments; ++i) {
      const int quad = T::Quad(part, i);
      (quad / kShare == Block() ? quads_ : room)[quad] = sums[i];
    }
    Arrivals::FenceForCopies();
    SyncParts();
    for (int step = 1 + part; Lane() == 0 && step < kBlocks; step += T::kParts) {
      const int block = (Block() + step) % kBlocks;
      arrivals_.Copy(block, Term(Block(), 0), room + block * kShare, kShareBytes);
    }
    arrivals_.Await(0);
    TellOtherBlocks();
  }

  __device__ __forceinline__ void Write(const GateArgs& args, const T& tile, int threads) const {
    for (int quad = threadIdx.x; quad < kShare; quad += threads) {
      float4 halves[kHalves] = {};
#pragma unroll
      for (int block = 0; block < kBlocks; ++block)
        AddTo(halves[block * kHalves / kBlocks], *Term(block, quad));
      AddTo(halves[0], halves[1]);
      tile.Write(args, Block() * kShare + quad, halves[0]);
    }
  }

  float4* quads_;
  Arrivals arrivals_;
};

}  // namespace moeroute::kernels
