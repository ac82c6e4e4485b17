#include "kernels/cuda/launch.cuh"
#include "kernels/rows/rows_cuda.h"

namespace moeroute::kernels {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;
// So many rows load side by side. The second is for a top-8 with its shared expert.
constexpr int kUsualSlots = 8;
constexpr int kMostSlots = 9;

// It is kept in whole words until it is used. Otherwise the compiler gives each 16-bit element a
// register as soon as it has loaded, and so waits for one row before it asks for the next.
template <class Element, int kWidth>
struct Piece {
  using Bits = std::conditional_t<kWidth == 1, Element, uint4>;

  __device__ __forceinline__ float operator[](int i) const {
    if constexpr (kWidth == 1) {
      return static_cast<float>(bits);
    } else {
      const int at = i * sizeof(Element) / 4;
      const uint32_t word = at == 0 ? bits.x : at == 1 ? bits.y : at == 2 ? bits.z : bits.w;
      if constexpr (std::is_same_v<Element, float>) return BitsAs<float>(word);
      if constexpr (std::is_same_v<Element, __half>) return WidenFloat16(i % 2 ? word >> 16 : word);
      return BitsAs<float>(i % 2 ? word & 0xFFFF0000 : word << 16);
    }
  }

  Bits bits;
};

// With the CPU's NaN.
template <class Element>
__device__ __forceinline__ Element Narrow(float x) {
  if constexpr (std::is_same_v<Element, float>) {
    return WithPlainNan(x);
  } else {
    const uint16_t nan = std::is_same_v<Element, __half> ? 0x7E00 : 0x7FC0;
    return x == x ? Element(x) : BitsAs<Element>(nan);
  }
}

// The experts' weights have swept these from the cache, and each is read only after another.
__device__ __forceinline__ void PrefetchRoute(const SumArgs& args, int route) {
  if (args.weights != nullptr) PrefetchToL2(args.weights + route);
  for (const Integers& each : {args.row_of_route, args.ids}) {
    if (each.data != nullptr)
      PrefetchToL2(static_cast<const char*>(each.data) +
                   int64_t{route} * (each.dtype == DType::kInt64 ? 8 : 4));
  }
}

// A thread has `kWidth` columns of a token, and a token has `parts` blocks. Each lane looks up one
// route for its warp, and then several rows load side by side.
// `kEager` is for rows in order, which need not wait for the ids unless most may be other ranks'.
template <class Element, int kWidth, bool kEager, int kSlotsAtOnce>
__global__ void __launch_bounds__(kThreads, kSlotsAtOnce == kUsualSlots ? 8 : 7)
    SumRows(const __grid_constant__ SumArgs args, const Divisor parts) {
  using Columns = Piece<Element, kWidth>;
  const int token = parts.Floor(blockIdx.x);
  const int wanted = ((blockIdx.x - token * parts.value()) * kThreads + threadIdx.x) * kWidth;
  const int column = min(wanted, args.hidden - kWidth);
  const auto load = [&](const void* rows, int64_t start) {
    const Element* const first = static_cast<const Element*>(rows) + start + column;
    const auto* const bits = reinterpret_cast<const typename Columns::Bits*>(first);
    // Permuted rows are seldom in the cache, and would push out lines that must be written back.
    return Columns{kEager ? *bits : __ldcs(bits)};
  };
  if (!kEager && threadIdx.x == 0 && args.topk > 0) PrefetchRoute(args, token * args.topk);
  AwaitEarlierKernels();
  if (wanted - Lane() * kWidth >= args.hidden) return;

  Columns shared = {};
  if (args.shared != nullptr) shared = load(args.shared, token * args.shared_stride);
  float sums[kWidth] = {};
#pragma unroll 1
  for (int first = token * args.topk, end = first + args.topk; first < end; first += kSlotsAtOnce) {
    Columns pieces[kSlotsAtOnce];
#pragma unroll
    for (int i = 0; i < kSlotsAtOnce; ++i) {
      if (kEager && first + i < end) pieces[i] = load(args.rows, (first + i) * args.rows_stride);
    }
    const int route = first + Lane();
    const bool looks = Lane() < kSlotsAtOnce && route < end;
    const float own_weight = looks ? WeightOf(args, route) : 0;
    const int32_t own_row = looks ? RowOf(args, route) : -1;
    const uint32_t kept = __ballot_sync(kAllLanes, own_row >= 0);
    if (!kEager) {
#pragma unroll
      for (int i = 0; i < kSlotsAtOnce; ++i) {
        const int32_t row = __shfl_sync(kAllLanes, own_row, i);
        if (row >= 0) pieces[i] = load(args.rows, row * args.rows_stride);
      }
    }
#pragma unroll
    for (int i = 0; i < kSlotsAtOnce; ++i) {
      const float weight = __shfl_sync(kAllLanes, own_weight, i);
      if ((kept >> i & 1) == 0) continue;
#pragma unroll
      for (int j = 0; j < kWidth; ++j) sums[j] += weight * pieces[i][j];
    }
  }
  alignas(typename Columns::Bits) Element result[kWidth];
#pragma unroll
  for (int j = 0; j < kWidth; ++j) {
    const float scaled = sums[j] * args.scale;
    result[j] = Narrow<Element>(args.shared != nullptr ? scaled + shared[j] : scaled);
  }
  if (wanted != column) return;
  Element* const to = static_cast<Element*>(args.sums) + int64_t{token} * args.hidden + column;
  *reinterpret_cast<typename Columns::Bits*>(to) =
      *reinterpret_cast<typename Columns::Bits*>(result);
}

template <class Element, int kSlots>
auto SumRowsOf(bool aligned, bool eager) {
  constexpr int kWidth = 16 / sizeof(Element);
  if (!aligned) return SumRows<Element, 1, false, kUsualSlots>;
  return eager ? SumRows<Element, kWidth, true, kSlots> : SumRows<Element, kWidth, false, kSlots>;
}

auto KernelFor(DType dtype, bool aligned, bool eager = false, int topk = 0) {
  if (dtype == DType::kFloat32) return SumRowsOf<float, kUsualSlots>(aligned, eager);
  if (dtype == DType::kFloat16) return SumRowsOf<__half, kUsualSlots>(aligned, eager);
  return topk == kMostSlots ? SumRowsOf<__nv_bfloat16, kMostSlots>(aligned, eager)
                            : SumRowsOf<__nv_bfloat16, kUsualSlots>(aligned, eager);
}

}  // namespace

cudaError_t LoadSumKernels(const GpuInfo& gpu) {
  for (const DType dtype : {DType::kFloat32, DType::kFloat16, DType::kBfloat16}) {
    const cudaError_t error = LoadKernels(
        gpu, KernelFor(dtype, false), KernelFor(dtype, true), KernelFor(dtype, true, true),
        KernelFor(dtype, true, false, kMostSlots), KernelFor(dtype, true, true, kMostSlots));
    if (error != cudaSuccess) return error;
  }
  return cudaSuccess;
}

cudaError_t LaunchSum(const SumArgs& args, const Queue& queue) {
  if (args.tokens == 0) return cudaSuccess;
  const int size = SizeOf(args.dtype);
  const auto address = [](const void* data) { return reinterpret_cast<uintptr_t>(data); };
  const bool aligned = (address(args.rows) | address(args.shared) | address(args.sums) |
                        (args.rows_stride | args.shared_stride | args.hidden) * size) %
                           16 ==
                       0;
  const int parts = CeilDiv(args.hidden, kThreads * (aligned ? 16 / size : 1));
  const bool eager = args.row_of_route.data == nullptr && args.expert_map == nullptr;
  return Launch(KernelFor(args.dtype, aligned, eager, args.topk), {args.tokens * parts, kWarps},
                queue, args, Divisor(parts));
}

}  // namespace moeroute::kernels
