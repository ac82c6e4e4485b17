#include "kernels/gate/product_cuda.h"

#include <algorithm>
#include <array>
#include <span>

#include "kernels/gate/hopper_cuda.h"
#include "kernels/gate/part.cuh"
#include "kernels/gate/tile_sums.cuh"

namespace moeroute::kernels {
namespace {

constexpr int kMostChunkWarps = 16;

// For the fewest tokens, a block has one of them and all of two experts, and so needs no cluster. A
// fragment's rows and columns are eight chunks, and its diagonals are their sums.
template <class Operands>
__global__ void __launch_bounds__(kMostChunkWarps* kWarpSize)
    WarpForEachEightChunks(const __grid_constant__ GateArgs args) {
  const int pairs = CeilDiv(args.experts, 2);
  const int expert = blockIdx.x % pairs * 2;
  const int row = blockIdx.x / pairs;
  const int chunk = threadIdx.x / 4;
  const int starts[] = {expert * args.hidden, min(expert + 1, args.experts - 1) * args.hidden};
  if (const int column = threadIdx.x / 2 * (kChunkColumns / 2); column < args.hidden) {
    const int start = threadIdx.x % 2 == 0 ? starts[0] : starts[1];
    PrefetchToL2(static_cast<const char*>(args.weight.data) +
                 (start + column) * SizeOf(args.weight.dtype));
  }
  auto* const sums = reinterpret_cast<float2*>(SharedMemory());  // Of each chunk.
  AwaitEarlierKernels();
  if (SwitchedOff(args.only_if)) return;

  Pieces<Operands> upper, lower;
  Pieces<typename Operands::Tokens> token;
  upper.Load(args.weight, starts[0], chunk, args.hidden);
  lower.Load(args.weight, starts[1], chunk, args.hidden);
  token.Load(args.states, row * args.states_stride, chunk, args.hidden);
  upper.Arrange(), lower.Arrange(), token.Arrange();
  const float4 products = Pieces<Operands>::Product(upper, lower, token);
  if (Lane() % 4 == Lane() / 8)
    sums[chunk] = chunk % 2 == 0 ? float2{products.x, products.z} : float2{products.y, products.w};
  __syncthreads();
  if (threadIdx.x >= kWarpSize) return;

  // A lane for each expert's slice.
  const int chunks = blockDim.x / kWarpSize;
  const int which = Lane() / kSlices % 2;
  const float* const terms = &sums[Lane() % kSlices * chunks].x + which;
  float slice = 0;
#pragma unroll
  for (int i = 0; i < kMostChunkWarps; ++i) {
    if (i < chunks) slice += terms[2 * i];
  }
  float halves[kHalves] = {};
#pragma unroll
  for (int i = 0; i < kSlices; ++i)
    halves[i * kHalves / kSlices] += __shfl_sync(kAllLanes, slice, i, kSlices);
  if (Lane() == which * kSlices) WriteLogit(args, row, expert + which, halves[0] + halves[1]);
}

// For few tokens: each warp of a cluster has one chunk, so all loads are under way at once.
template <class Operands, class T>
__global__ void __launch_bounds__(kMostChunkWarps* kWarpSize)
    WarpForEachChunk(const __grid_constant__ GateArgs args) {
  using Sums = TileSums<T, kSlices>;
  const int warp = Warp();
  const int warps = blockDim.x / kWarpSize;
  const int chunk = Sums::Block() * warps + warp;
  const T tile(args, Sums::Number());
  const Part<Operands, T, true> part(args, tile, 0);
  part.PrefetchWeights(chunk);
  const Sums sums(SharedMemory());
  auto* const chunks = reinterpret_cast<float4*>(SharedMemory(Sums::kBytes));
  AwaitEarlierKernels();
  if (SwitchedOff(args.only_if)) return;

  float4 products[T::kFragments] = {};
  part.AddChunk(chunk, products);
#pragma unroll
  for (int i = 0; i < T::kFragments; ++i) chunks[warp * T::kQuads + T::Quad(0, i)] = products[i];
  sums.Open();
  __syncthreads();
  for (int quad = threadIdx.x; quad < T::kQuads; quad += blockDim.x) {
    float4 slice = {};
#pragma unroll
    for (int i = 0; i < kMostChunkWarps; ++i) {
      if (i < warps) AddTo(slice, chunks[i * T::kQuads + quad]);
    }
    sums.Send(quad, slice);
  }
  sums.Finish(args, tile);
}

// For any call: each warp has a part of the tile, and goes through its block's slices.
template <class Operands, class T, int kBlocks, bool kAligned>
__global__ void __launch_bounds__(T::kParts* kWarpSize)
    WarpForEachPart(const __grid_constant__ GateArgs args) {
  using Sums = TileSums<T, kBlocks>;
  const int warp = Warp();
  const T tile(args, Sums::Number());
  const Part<Operands, T, kAligned> part(args, tile, warp);
  const int chunks = ChunksASlice(args);
  int chunk = Sums::Block() * chunks;
  for (int i = 0; tile.Token(warp, 0) == 0 && i < chunks; ++i) part.PrefetchWeights(chunk + i);
  const Sums sums(SharedMemory());
  AwaitEarlierKernels(/*leaves_room=*/false);
  if (SwitchedOff(args.only_if)) return;

  sums.AddAndFinish(args, tile, warp, SharedMemory(Sums::kBytes), [&](auto& slice) {
#pragma unroll 1
    for (int i = 0; i < chunks; ++i) part.AddChunk(chunk++, slice);
  });
}

struct Variant {
  void (*kernel)(GateArgs);
  int most_blocks;  // For each multiprocessor.
  int experts;
  int tokens;
  int blocks;  // Of a tile.
  int warps;   // 0 for as many as a slice has chunks.
  int shared_bytes;
  int bytes_a_warp;
  bool needs_alignment = true;

  int Tiles(const GateArgs& args) const {
    return CeilDiv(args.experts, experts) * CeilDiv(args.rows, tokens);
  }
};

template <class Operands>
Variant ByEights(int most_blocks) {
  return {WarpForEachEightChunks<Operands>, most_blocks, 2, 1, 1, 0, 0, 8 * sizeof(float2)};
}

template <class Operands, class T>
Variant ByChunks(int most_blocks) {
  using Sums = TileSums<T, kSlices>;
  return {WarpForEachChunk<Operands, T>,
          most_blocks,
          T::kExperts,
          T::kTokens,
          kSlices,
          0,
          Sums::kBytes,
          Sums::kTileBytes};
}

template <class Operands, class T, int kBlocks, bool kAligned = true>
Variant ByParts(int most_blocks = INT32_MAX) {
  using Sums = TileSums<T, kBlocks>;
  return {WarpForEachPart<Operands, T, kBlocks, kAligned>,
          most_blocks,
          T::kExperts,
          T::kTokens,
          kBlocks,
          T::kParts,
          Sums::kBytes + (kBlocks > 1 ? Sums::kTileBytes : 0),
          0,
          kAligned};
}

// The first that fits a call runs it, and the last fits any. They all give the same bits.
template <DType kWeights, DType kTokens = kWeights>
std::span<const Variant> Variants() {
  using Small = Tile<1, 2, 4, 1>;
  if constexpr (kWeights == DType::kFloat32) {
    using Operands = std::conditional_t<kTokens == DType::kBfloat16, SplitOperands, WideOperands>;
    static const std::array kTable = {ByEights<Operands>(2),
                                      ByChunks<Operands, Tile<1, 1>>(2),
                                      ByChunks<Operands, Tile<1, 2>>(2),
                                      ByParts<Operands, Tile<2, 2, 2, 4>, kSlices>(8),
                                      ByParts<Operands, Tile<2, 2, 2, 4>, 1>(),
                                      ByParts<Operands, Small, 1, false>()};
    return kTable;
  } else {
    using Operands = NarrowOperands<kWeights>;
    static const std::array kTable = {ByEights<Operands>(1),
                                      ByChunks<Operands, Tile<1, 1>>(1),
                                      ByChunks<Operands, Tile<1, 2>>(1),
                                      ByChunks<Operands, Tile<2, 2>>(1),
                                      ByParts<Operands, Tile<2, 2, 2, 2>, kSlices>(8),
                                      ByParts<Operands, Small, 1>(4),
                                      ByParts<Operands, Tile<4, 2, 2, 4>, 1>(),
                                      ByParts<Operands, Small, 1, false>()};
    return kTable;
  }
}

std::span<const Variant> VariantsFor(DType weights, DType tokens) {
  if (weights != DType::kFloat32)
    return weights == DType::kFloat16 ? Variants<DType::kFloat16>() : Variants<DType::kBfloat16>();
  return tokens == DType::kBfloat16 ? Variants<DType::kFloat32, DType::kBfloat16>()
                                    : Variants<DType::kFloat32>();
}

bool IsAligned(const GateArgs& args) {
  const auto addresses =
      reinterpret_cast<uintptr_t>(args.states.data) | reinterpret_cast<uintptr_t>(args.weight.data);
  return addresses % 16 == 0 && args.hidden % kPieceColumns == 0 &&
         args.states_stride * SizeOf(args.states.dtype) % 16 == 0;
}

}  // namespace

cudaError_t LoadGateKernels(const GpuInfo& gpu) {
  for (const DType tokens : {DType::kFloat32, DType::kFloat16, DType::kBfloat16}) {
    for (const DType weights : {tokens, DType::kFloat32}) {
      for (const Variant& variant : VariantsFor(weights, tokens)) {
        const cudaError_t error = LoadKernels(gpu, variant.kernel);
        if (error != cudaSuccess) return error;
      }
    }
  }
  return gpu.is_hopper ? LoadHopperGateKernels(gpu) : cudaSuccess;
}

cudaError_t LaunchGate(const GateArgs& args, const Queue& queue) {
  if (args.rows == 0) return cudaSuccess;
  const int chunks = ChunksASlice(args);
  const bool aligned = IsAligned(args);
  const Variant& variant = *std::ranges::find_if(
      VariantsFor(args.weight.dtype, args.states.dtype), [&](const Variant& candidate) {
        return CeilDiv(candidate.Tiles(args) * candidate.blocks, queue.gpu.multiprocessors) <=
                   candidate.most_blocks &&
               (aligned || !candidate.needs_alignment) &&
               (queue.gpu.has_clusters || candidate.blocks == 1) &&
               (chunks <= kMostChunkWarps || candidate.warps > 0);
      });
  const bool narrow = args.weight.dtype != DType::kFloat32 || args.states.dtype == DType::kBfloat16;
  if (variant.warps > 0 && queue.gpu.is_hopper && aligned && narrow)
    return LaunchHopperGate(args, queue);
  const int warps = variant.warps > 0 ? variant.warps : chunks;
  const LaunchShape shape = {.blocks = variant.blocks,
                             .warps = warps,
                             .shared_bytes = variant.shared_bytes + warps * variant.bytes_a_warp,
                             .one_cluster = true,
                             .repeats = variant.Tiles(args)};
  return Launch(variant.kernel, shape, queue, args);
}

}  // namespace moeroute::kernels
