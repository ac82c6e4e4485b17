#include "kernels/gate/hopper_cuda.h"

#include <algorithm>
#include <array>
#include <span>

#include "kernels/cuda/driver.h"
#include "kernels/gate/hopper.cuh"
#include "kernels/gate/tile_sums.cuh"

namespace moeroute::kernels {
namespace {

constexpr int kGroupWarps = 4;
constexpr int kMostStages = 16;
constexpr int kMostRowsWithRoom = 128;  // Their route is one cluster.
constexpr int kBarrierBytes = 2 * kMostStages * Arrivals::kBytes;

template <int kExperts, int kTokens>
using GroupTile = Tile<1, kTokens / 8, kExperts / 16>;

struct Matrices {
  CUtensorMap weight;
  CUtensorMap states;
};

// A ring of stages, each with a chunk of the tile's experts and then of its tokens. Here `kType` is
// the weights' dtype. With float32, the tokens are bfloat16.
template <DType kType, class T>
class Stages {
 public:
  static constexpr int kWeightBoxes = SizeOf(kType) / 2;
  static constexpr int kWeightRows = kWeightBoxes * T::kExperts;
  static constexpr int kBytes = (kWeightRows + T::kTokens) * kBoxRowBytes;  // Of one.

  struct Place {
    int stage = 0;
    int round = 0;
  };

  // A barrier of the block must follow.
  __device__ __forceinline__ Stages(char* barriers, char* room, int count)
      : barriers_(barriers), boxes_(room + -SharedAddress(room) % kBoxAlignment), count_(count) {
    if (threadIdx.x >= count) return;
    Filled(threadIdx.x).Create(1);
    Emptied(threadIdx.x).Create(T::kParts);
  }

  __device__ __forceinline__ void Advance(Place& place) const {
    if (++place.stage == count_) place = {0, place.round + 1};
  }

  // By one thread.
  __device__ __forceinline__ void Fill(int stage, const Matrices& from, const T& tile,
                                       int chunk) const {
    const int column = chunk * kChunkColumns;
    Filled(stage).ArriveAndExpect(kBytes);
    for (int box = 0; box < kWeightBoxes; ++box) {
      CopyBox(from.weight, tile.first_expert, column * kWeightBoxes + box * kChunkColumns,
              Row(stage, box * T::kExperts), Filled(stage));
    }
    CopyBox(from.states, tile.first_token, column, Row(stage, kWeightRows), Filled(stage));
  }

  __device__ __forceinline__ char* Row(int stage, int row) const {
    return boxes_ + stage * kBytes + row * kBoxRowBytes;
  }
  __device__ __forceinline__ Arrivals Filled(int stage) const {
    return Arrivals(barriers_ + stage * Arrivals::kBytes);
  }
  __device__ __forceinline__ Arrivals Emptied(int stage) const {
    return Filled(kMostStages + stage);
  }

 private:
  char* barriers_;
  char* boxes_;
  int count_;
};

// A group of warps goes through the ring, for 64 of the tile's experts.
template <DType kType, class T>
class Multiplier {
 public:
  __device__ __forceinline__ Multiplier(const Stages<kType, T>& stages, int warp)
      : stages_(stages),
        warp_(warp),
        experts_(BoxAt(stages.Row(0, warp / kGroupWarps * 64))),
        tokens_(BoxAt(stages.Row(0, stages.kWeightRows))) {}

  // A product takes long to come back, so up to kBatch are under way at once.
  template <int kBatch>
  __device__ __forceinline__ void Add(int chunks, float4 (&sums)[T::kFragments]) {
#pragma unroll 1
    for (; chunks >= kBatch; chunks -= kBatch)
      AddBatch(sums, std::make_integer_sequence<int, kBatch>());
    if constexpr (kBatch > 1) Add<kBatch / 2>(chunks, sums);
  }

 private:
  template <int... kIndex>
  __device__ __forceinline__ void AddBatch(float4 (&sums)[T::kFragments],
                                           std::integer_sequence<int, kIndex...>) {
    constexpr int kBatch = sizeof...(kIndex);
    float4 products[kBatch][T::kFragments];
    int used[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      used[i] = place_.stage;
      const uint32_t offset = place_.stage * (Stages<kType, T>::kBytes / 16);
      stages_.Filled(place_.stage).Await(place_.round);
      if constexpr (kType == DType::kFloat32) {
        StartSplitProduct(products[i], stages_.Row(place_.stage, 16 * warp_),
                          T::kExperts * kBoxRowBytes, tokens_ + offset);
      } else {
        StartProduct<kType>(products[i], experts_ + offset, tokens_ + offset);
      }
      stages_.Advance(place_);
    }
    const auto add = [&](int i) {
      if (Lane() == 0) stages_.Emptied(used[i]).Arrive();
#pragma unroll
      for (int j = 0; j < T::kFragments; ++j) AddTo(sums[j], products[i][j]);
    };
    ((AwaitProduct<kBatch - 1 - kIndex>(products[kIndex]), add(kIndex)), ...);
  }

  const Stages<kType, T>& stages_;
  int warp_;
  uint32_t experts_;
  uint32_t tokens_;
  typename Stages<kType, T>::Place place_;
};

// One more warp refills the ring. Where that would leave the others too few registers, it comes in
// a whole group, which gives them its own.
template <class T, int kBlocks, int kBatch>
constexpr bool kShiftsRegisters = T::kParts > kGroupWarps &&
                                  4 * T::kFragments*(kBatch + (kBlocks == kSlices ? 1 : 2)) > 128;
template <class T, int kBlocks, int kBatch>
constexpr int kWarps = T::kParts + (kShiftsRegisters<T, kBlocks, kBatch> ? kGroupWarps : 1);

template <DType kType, class T, int kBlocks, int kBatch>
__global__ void __launch_bounds__(kWarps<T, kBlocks, kBatch>* kWarpSize, 1)
    GroupForEach64Experts(const __grid_constant__ Matrices matrices,
                          const __grid_constant__ GateArgs args, int stage_count) {
  using Sums = TileSums<T, kBlocks>;
  const int warp = Warp();
  const T tile(args, Sums::Number());
  const int chunks = ChunksASlice(args) * Sums::kSlicesABlock;
  const int first = Sums::Block() * chunks;
  if (threadIdx.x == 0) PrefetchMap(matrices.states), PrefetchMap(matrices.weight);
  // The warps share out the first round.
  const auto for_each_stage = [&](auto body) {
    for (int stage = warp; Lane() == 0 && stage < stage_count; stage += kWarps<T, kBlocks, kBatch>)
      body(stage);
    __syncwarp();
  };
  if (tile.first_token == 0) {
    for_each_stage([&](int stage) {
      constexpr int kBoxes = Stages<kType, T>::kWeightBoxes;
      for (int box = 0; box < kBoxes; ++box)
        PrefetchBox(matrices.weight, tile.first_expert,
                    ((first + stage) * kBoxes + box) * kChunkColumns);
    });
  }
  const Sums sums(SharedMemory());
  const Stages<kType, T> stages(SharedMemory(Sums::kBytes),
                                SharedMemory(Sums::kBytes + kBarrierBytes), stage_count);
  __syncthreads();
  AwaitEarlierKernels(/*leaves_room=*/args.rows <= kMostRowsWithRoom);
  if (SwitchedOff(args.only_if)) return;

  for_each_stage([&](int stage) { stages.Fill(stage, matrices, tile, first + stage); });
  if (warp >= T::kParts) {
    if constexpr (kShiftsRegisters<T, kBlocks, kBatch>)
      asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (threadIdx.x == T::kParts * kWarpSize) {
      typename Stages<kType, T>::Place place;
      for (int chunk = stage_count; chunk < chunks; ++chunk, stages.Advance(place)) {
        stages.Emptied(place.stage).Await(place.round);
        stages.Fill(place.stage, matrices, tile, first + chunk);
      }
    }
    __syncwarp();
    AwaitOtherBlocks();
  } else {
    if constexpr (kShiftsRegisters<T, kBlocks, kBatch>)
      asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    Multiplier<kType, T> multiplier(stages, warp);
    sums.AddAndFinish(args, tile, warp, stages.Row(0, 0), [&](auto& slice) {
      multiplier.template Add<kBatch>(ChunksASlice(args), slice);
    });
  }
}

struct Variant {
  void (*kernel)(Matrices, GateArgs, int);
  int least_hidden;
  int experts;
  int tokens;
  int blocks;
  int warps;
  int tile_bytes;
  int fixed_bytes;
  int stage_bytes;

  int Tiles(const GateArgs& args) const {
    return CeilDiv(args.experts, experts) * CeilDiv(args.rows, tokens);
  }
};

template <DType kType, int kExperts, int kTokens, int kBlocks, int kBatch>
Variant VariantOf(int least_hidden = 0) {
  using T = GroupTile<kExperts, kTokens>;
  using Sums = TileSums<T, kBlocks>;
  return {GroupForEach64Experts<kType, T, kBlocks, kBatch>,
          least_hidden,
          kExperts,
          kTokens,
          kBlocks,
          kWarps<T, kBlocks, kBatch>,
          Sums::kTileBytes,
          Sums::kBytes + kBarrierBytes + kBoxAlignment,
          Stages<kType, T>::kBytes};
}

// The first that fits the GPU at once runs a call, or else the last.
template <DType kType>
std::span<const Variant> Variants() {
  static const std::array kTable = {
      VariantOf<kType, 64, 16, 8, 4>(),  VariantOf<kType, 64, 32, 8, 4>(),
      VariantOf<kType, 64, 48, 8, 4>(),  VariantOf<kType, 128, 48, 8, 2>(),
      VariantOf<kType, 128, 80, 8, 2>(), VariantOf<kType, 128, 160, 8, 1>(4096),
      VariantOf<kType, 64, 64, 2, 4>(),  VariantOf<kType, 128, 64, 2, 4>(),
      VariantOf<kType, 128, 128, 2, 1>()};
  return kTable;
}

std::span<const Variant> VariantsFor(DType weights) {
  constexpr DType kWide = DType::kFloat32;
  static const std::array kForWide = {
      VariantOf<kWide, 64, 16, 8, 1>(),  VariantOf<kWide, 64, 32, 8, 1>(),
      VariantOf<kWide, 64, 48, 8, 1>(),  VariantOf<kWide, 128, 48, 8, 1>(),
      VariantOf<kWide, 128, 80, 8, 1>(), VariantOf<kWide, 64, 64, 2, 1>(),
      VariantOf<kWide, 128, 64, 2, 1>()};
  if (weights == kWide) return kForWide;
  return weights == DType::kFloat16 ? Variants<DType::kFloat16>() : Variants<DType::kBfloat16>();
}

bool Describe(CUtensorMap& map, const void* data, int rows, int columns, int64_t stride,
              int box_rows) {
  const cuuint64_t sizes[] = {static_cast<cuuint64_t>(columns), static_cast<cuuint64_t>(rows)};
  const cuuint64_t row_bytes = stride * sizeof(uint16_t);
  const cuuint32_t box[] = {kChunkColumns, static_cast<cuuint32_t>(box_rows)};
  const cuuint32_t steps[] = {1, 1};
  return MOEROUTE_DRIVER(cuTensorMapEncodeTiled)(
             &map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 2, const_cast<void*>(data), sizes, &row_bytes,
             box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
}

}  // namespace

cudaError_t LoadHopperGateKernels(const GpuInfo& gpu) {
  for (const DType weights : {DType::kFloat32, DType::kFloat16, DType::kBfloat16}) {
    for (const Variant& variant : VariantsFor(weights)) {
      const cudaError_t error = LoadKernels(gpu, variant.kernel);
      if (error != cudaSuccess) return error;
    }
  }
  return cudaSuccess;
}

cudaError_t LaunchHopperGate(const GateArgs& args, const Queue& queue) {
  const std::span<const Variant> variants = VariantsFor(args.weight.dtype);
  const Variant& variant =
      *std::find_if(variants.begin(), variants.end() - 1, [&](const Variant& candidate) {
        // A cluster lies within one group of multiprocessors, so large ones leave some unused.
        const int room = queue.gpu.multiprocessors * (candidate.blocks == kSlices ? 7 : 8) / 8;
        return candidate.Tiles(args) * candidate.blocks <= room &&
               args.hidden >= candidate.least_hidden;
      });
  const int chunks = ChunksASlice(args) * kSlices / variant.blocks;
  const int most_stages = (queue.gpu.max_shared_bytes - variant.fixed_bytes) / variant.stage_bytes;
  const int stages = std::min({kMostStages, chunks, most_stages});
  const int ring_bytes = std::max(stages * variant.stage_bytes, variant.tile_bytes);
  Matrices matrices;
  const int halves = args.hidden * SizeOf(args.weight.dtype) / 2;  // Maps count in 16 bits.
  if (!Describe(matrices.weight, args.weight.data, args.experts, halves, halves, variant.experts) ||
      !Describe(matrices.states, args.states.data, args.rows, args.hidden, args.states_stride,
                variant.tokens)) {
    return cudaErrorInvalidValue;
  }
  const LaunchShape shape = {.blocks = variant.blocks,
                             .warps = variant.warps,
                             .shared_bytes = variant.fixed_bytes + ring_bytes,
                             .one_cluster = true,
                             .repeats = variant.Tiles(args)};
  return Launch(variant.kernel, shape, queue, matrices, args, stages);
}

}  // namespace moeroute::kernels
