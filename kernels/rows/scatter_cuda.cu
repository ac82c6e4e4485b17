#include <cuda_fp8.h>

#include <bit>

#include "kernels/cuda/launch.cuh"
#include "kernels/rows/rows_cuda.h"

namespace moeroute::kernels {
namespace {

constexpr int kPiece = 16;  // The columns that a thread quantises, and so the bytes that it stores.
constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kMostThreads = 1024;
constexpr int kSlotsAtOnce = 8;

// Calls store(slot, row) for each of a token's rows. Their numbers load side by side.
template <class Store>
__device__ __forceinline__ void ForRows(const ScatterArgs& args, int token, Store store) {
  if (args.row_of_route == nullptr) return store(0, token);
#pragma unroll 1
  for (int first = 0; first < args.topk; first += kSlotsAtOnce) {
    int32_t rows[kSlotsAtOnce];
#pragma unroll
    for (int i = 0; i < kSlotsAtOnce; ++i)
      rows[i] = RowOf(args, token, min(first + i, args.topk - 1));
#pragma unroll
    for (int i = 0; i < kSlotsAtOnce; ++i) {
      if (first + i < args.topk && rows[i] >= 0) store(first + i, rows[i]);
    }
  }
}

template <class Element>
struct alignas(16) Piece {
  __device__ float operator[](int i) const { return static_cast<float>(at[i]); }

  Element at[kPiece];
};

// ToFloat8() of finite values. One step of Newton's on the product with the rounded reciprocal
// gives the rounded quotient; the residual's sign is the one that keeps a zero's.
template <class Element>
__device__ __forceinline__ uint4 CodesOf(const Piece<Element>& piece, float scale) {
  const float reciprocal = 1 / scale;
  const auto quotient = [&](int i) {
    const float near = piece[i] * reciprocal;
    return fmaf(-fmaf(near, scale, -piece[i]), reciprocal, near);
  };
  __nv_fp8x2_storage_t pairs[kPiece / 2];
#pragma unroll
  for (int i = 0; i < kPiece; i += 2)
    pairs[i / 2] =
        __nv_cvt_float2_to_fp8x2({quotient(i), quotient(i + 1)}, __NV_SATFINITE, __NV_E4M3);
  uint4 codes;
  memcpy(&codes, pairs, sizeof(codes));
  return codes;
}

// A thread has a piece. A group is `1 << log2_lanes` lanes or, with `whole_block`, the block. A
// token has `pitch` threads, of which the last may have no piece.
template <class Element>
__global__ void __launch_bounds__(kMostThreads)
    QuantizePieces(const __grid_constant__ ScatterArgs args, const Divisor pitch,
                   const int log2_lanes, const bool whole_block) {
  const int thread = blockIdx.x * blockDim.x + threadIdx.x;
  const int token = pitch.Floor(thread);
  const int place = thread - token * pitch.value();
  const bool has_piece = token < args.tokens && place * kPiece < args.hidden;
  if (!args.states_are_ready) AwaitEarlierKernels();

  Piece<Element> piece = {};
  if (has_piece) piece = static_cast<const Piece<Element>*>(StatesOf(args, token).data)[place];
  uint32_t largest = 0;
#pragma unroll
  for (int i = 0; i < kPiece; ++i) largest = max(largest, BitsAs<uint32_t>(piece[i]) & 0x7FFFFFFF);
  uint32_t nans[kPiece / 4] = {};
  if (MOEROUTE_RARELY(!IsFinite(BitsAs<float>(largest)))) {
    largest = 0;
#pragma unroll
    for (int i = 0; i < kPiece; ++i) {
      largest = max(largest, MagnitudeOf(piece[i]));
      if (IsFinite(piece[i])) continue;
      nans[i / 4] |= uint32_t{kFloat8Nan} << i % 4 * 8;
      piece.at[i] = Element(0.0F);
    }
  }
#pragma unroll
  for (int step = 0; step < 5; ++step) {
    if (step < log2_lanes) largest = max(largest, __shfl_xor_sync(kAllLanes, largest, 1 << step));
  }
  if (whole_block) {
    auto* const by_warp = reinterpret_cast<uint32_t*>(SharedMemory());
    if (Lane() == 0) by_warp[threadIdx.x / kWarpSize] = largest;
    __syncthreads();
    largest = __reduce_max_sync(kAllLanes, Lane() * kWarpSize < blockDim.x ? by_warp[Lane()] : 0);
  }
  const float scale = ScaleFor(args, largest);
  uint4 codes = CodesOf(piece, scale);
  codes = {codes.x | nans[0], codes.y | nans[1], codes.z | nans[2], codes.w | nans[3]};

  // Without a table it needs nothing of the kernel before it, but must not end sooner.
  if (args.states_are_ready && (args.row_of_route != nullptr || blockIdx.x == gridDim.x - 1))
    AwaitEarlierKernels(/*leaves_room=*/false);
  if (!has_piece) return;
  const int group = whole_block ? 0 : place >> log2_lanes;
  const int spread = whole_block ? 0 : (1 << log2_lanes) - 1;  // Lanes share the scale's stores.
  ForRows(args, token, [&](int slot, int row) {
    reinterpret_cast<uint4*>(RowAt(args, row))[place] = codes;
    if ((group << log2_lanes) + (slot & spread) == place) ScaleAt(args, row, group) = scale;
  });
}

// For any size and alignment. A warp has a group.
__global__ void QuantizeGroups(const __grid_constant__ ScatterArgs args) {
  const int64_t number = int64_t{blockIdx.x} * kWarps + Warp();
  const auto token = static_cast<int>(number / args.groups);
  const auto group = static_cast<int>(number % args.groups);
  const int size = args.hidden / args.groups;
  AwaitEarlierKernels();
  if (token >= args.tokens) return;
  const Floats states = StatesOf(args, token);
  const int first = group * size + Lane(), end = (group + 1) * size;
  uint32_t largest = 0;
  for (int i = first; i < end; i += kWarpSize) largest = max(largest, MagnitudeOf(states[i]));
  const float scale = ScaleFor(args, __reduce_max_sync(kAllLanes, largest));
  for (int i = first; i < end; i += kWarpSize) {
    const auto code = static_cast<char>(ToFloat8(states[i], scale));
    ForRows(args, token, [&](int /*slot*/, int row) {
      RowAt(args, row)[i] = code;
      if (i == group * size) ScaleAt(args, row, group) = scale;
    });
  }
}

// blockIdx.x is the token, and a thread has a `Unit` of it.
template <class Unit>
__global__ void CopyRows(const __grid_constant__ ScatterArgs args) {
  const int token = blockIdx.x;
  const int place = blockIdx.y * kThreads + threadIdx.x;
  AwaitEarlierKernels();
  if (place * sizeof(Unit) < args.row_bytes) {
    const Unit unit = static_cast<const Unit*>(StatesOf(args, token).data)[place];
    ForRows(args, token,
            [&](int, int row) { reinterpret_cast<Unit*>(RowAt(args, row))[place] = unit; });
  }
  for (int group = place; group < args.groups; group += gridDim.y * kThreads) {
    const float scale = args.given_scales[int64_t{token} * args.groups + group];
    ForRows(args, token, [&](int, int row) { ScaleAt(args, row, group) = scale; });
  }
}

// A warp has a row.
template <class Unit>
__global__ void ZeroPadding(const __grid_constant__ ScatterArgs args) {
  const int row = args.first_padding + blockIdx.x * kWarps + Warp();
  AwaitEarlierKernels();
  if (row >= args.scale_rows || !IsPadding(args, row)) return;
  for (int i = Lane(); row < args.row_count && i * sizeof(Unit) < args.row_bytes; i += kWarpSize)
    reinterpret_cast<Unit*>(RowAt(args, row))[i] = {};
  for (int group = Lane(); group < args.groups; group += kWarpSize) ScaleAt(args, row, group) = 0;
}

bool IsAligned(const ScatterArgs& args) {
  return (reinterpret_cast<uintptr_t>(args.states) | reinterpret_cast<uintptr_t>(args.rows) |
          args.states_pitch | args.row_bytes) %
             sizeof(uint4) ==
         0;
}

cudaError_t LaunchQuantize(const ScatterArgs& args, const Queue& queue) {
  const int size = args.hidden / args.groups;
  const auto lanes = static_cast<uint32_t>(size / kPiece);
  const bool within_warp = size % kPiece == 0 && std::has_single_bit(lanes) && lanes <= kWarpSize;
  const bool whole_block = !within_warp && args.groups == 1 && lanes <= kMostThreads;
  if (!IsAligned(args) || !(within_warp || whole_block)) {
    const auto blocks =
        static_cast<int>(CeilDiv<int64_t>(int64_t{args.tokens} * args.groups, kWarps));
    return Launch(QuantizeGroups, {blocks, kWarps}, queue, args);
  }
  const int warps = whole_block ? CeilDiv<int>(lanes, kWarpSize) : kWarps;
  const int pitch = whole_block ? warps * kWarpSize : args.hidden / kPiece;
  const auto kernel = args.dtype == DType::kFloat32   ? QuantizePieces<float>
                      : args.dtype == DType::kFloat16 ? QuantizePieces<__half>
                                                      : QuantizePieces<__nv_bfloat16>;
  return Launch(kernel, {CeilDiv(args.tokens * pitch, warps * kWarpSize), warps, 4 * kWarpSize},
                queue, args, Divisor(pitch), whole_block ? 5 : std::countr_zero(lanes),
                whole_block);
}

template <class Unit>
cudaError_t LaunchWith(const ScatterArgs& args, const Queue& queue) {
  const int copies = CeilDiv<int>(args.row_bytes, kThreads * sizeof(Unit));
  const cudaError_t error =
      args.quantizes
          ? LaunchQuantize(args, queue)
          : Launch(CopyRows<Unit>, {.blocks = args.tokens, .warps = kWarps, .copies = copies},
                   queue, args);
  const int padding = args.scale_rows - args.first_padding;
  if (error != cudaSuccess || padding == 0) return error;
  return Launch(ZeroPadding<Unit>, {CeilDiv(padding, kWarps), kWarps}, queue, args);
}

}  // namespace

cudaError_t LoadScatterKernels(const GpuInfo& gpu) {
  return LoadKernels(gpu, QuantizePieces<float>, QuantizePieces<__half>,
                     QuantizePieces<__nv_bfloat16>, QuantizeGroups, CopyRows<uint4>, CopyRows<char>,
                     ZeroPadding<uint4>, ZeroPadding<char>);
}

cudaError_t LaunchScatter(const ScatterArgs& args, const Queue& queue) {
  if (args.tokens == 0) return cudaSuccess;
  return IsAligned(args) ? LaunchWith<uint4>(args, queue) : LaunchWith<char>(args, queue);
}

}  // namespace moeroute::kernels
