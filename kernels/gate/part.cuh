// A warp multiplies its part of a tile, straight from global memory.
#pragma once

#include "kernels/gate/operands.cuh"
#include "kernels/gate/tiles.cuh"

namespace moeroute::kernels {

// A lane's quarter of a row's chunk.
template <class Operands, bool kAligned = true>
struct Pieces {
  // `row` is where the row starts. This does not wait for the values.
  __device__ __forceinline__ void Load(const Floats& array, int64_t row, int chunk, int hidden) {
    const int early = chunk * kChunkColumns + Lane() % 4 * kPieceColumns;
    const int late = early + kChunkColumns / 2;
    first = Operands::template Load<kAligned>(array, row + early, hidden - early);
    second = Operands::template Load<kAligned>(array, row + late, hidden - late);
  }

  // Once, before Product().
  __device__ __forceinline__ void Arrange() {
    first = Operands::Arranged(first);
    second = Operands::Arranged(second);
  }

  // As for MultiplyAdd().
  template <class Tokens>
  static __device__ __forceinline__ float4 Product(const Pieces& upper, const Pieces& lower,
                                                   const Tokens& tokens) {
    float4 sums = {};
    Operands::Multiply(sums, upper.first, lower.first, tokens.first);
    Operands::Multiply(sums, upper.second, lower.second, tokens.second);
    return sums;
  }

  typename Operands::Piece first;
  typename Operands::Piece second;
};

// A warp's part of a tile. Past the last expert or token it reads that one again.
template <class Operands, class T, bool kAligned>
class Part {
 public:
  using Sums = float4[T::kFragments];

  __device__ __forceinline__ Part(const GateArgs& args, const T& tile, int part) : args_(args) {
#pragma unroll
    for (int i = 0; i < 2 * T::kAcross; ++i) {
      const int expert = tile.Expert(part, i / 2) + i % 2 * 8 + Lane() / 4;
      experts_[i] = min(expert, args.experts - 1) * args.hidden;
    }
#pragma unroll
    for (int i = 0; i < T::kDown; ++i)
      tokens_[i] = min(tile.Token(part, i) + Lane() / 4, args.rows - 1) * args.states_stride;
  }

  __device__ __forceinline__ void PrefetchWeights(int chunk) const {
    const int column = chunk * kChunkColumns + Lane() % 4 * (kChunkColumns / 4);
    if (column >= args_.hidden) return;
#pragma unroll
    for (const int expert : experts_) {
      PrefetchToL2(static_cast<const char*>(args_.weight.data) +
                   (expert + column) * SizeOf(args_.weight.dtype));
    }
  }

  __device__ __forceinline__ void AddChunk(int chunk, Sums& sums) const {
    using Chunk = Pieces<Operands, kAligned>;
    Pieces<typename Operands::Tokens, kAligned> tokens[T::kDown];
    Chunk experts[2 * T::kAcross];
#pragma unroll
    for (int i = 0; i < T::kDown; ++i)
      tokens[i].Load(args_.states, tokens_[i], chunk, args_.hidden);
#pragma unroll
    for (int i = 0; i < 2 * T::kAcross; ++i)
      experts[i].Load(args_.weight, experts_[i], chunk, args_.hidden);
#pragma unroll
    for (auto& pieces : tokens) pieces.Arrange();
#pragma unroll
    for (Chunk& pieces : experts) pieces.Arrange();
#pragma unroll
    for (int i = 0; i < T::kFragments; ++i) {
      const int upper = i / T::kDown * 2;
      AddTo(sums[i], Chunk::Product(experts[upper], experts[upper + 1], tokens[i % T::kDown]));
    }
  }

 private:
  const GateArgs& args_;
  int experts_[2 * T::kAcross];  // Where their rows start.
  int64_t tokens_[T::kDown];
};

}  // namespace moeroute::kernels
