#include "kernels/cuda/launch.cuh"
#include "kernels/rows/rows_cuda.h"

namespace moeroute::kernels {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kSlotsAtOnce = 8;

template <class Element, int kWidth>
struct alignas(kWidth * sizeof(Element)) Piece {
  Element at[kWidth];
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

// A thread has `kWidth` columns of a token, and a token has `parts` blocks. Each lane looks up one
// route for its warp, and then several rows load side by side.
template <class Element, int kWidth>
__global__ void __launch_bounds__(kThreads)
    SumRows(const __grid_constant__ SumArgs args, const Divisor parts) {
  using Columns = Piece<Element, kWidth>;
  const int token = parts.Floor(blockIdx.x);
  const int wanted = ((blockIdx.x - token * parts.value()) * kThreads + threadIdx.x) * kWidth;
  const int column = min(wanted, args.hidden - kWidth);
  const auto load = [&](const void* rows, int64_t start) {
    return *reinterpret_cast<const Columns*>(static_cast<const Element*>(rows) + start + column);
  };
  const bool in_order = args.row_of_route.data == nullptr;
  AwaitEarlierKernels();
  if (wanted - Lane() * kWidth >= args.hidden) return;

  Columns shared = {};
  if (args.shared != nullptr) shared = load(args.shared, token * args.shared_stride);
  float sums[kWidth] = {};
#pragma unroll 1
  for (int first = token * args.topk, end = first + args.topk; first < end; first += kSlotsAtOnce) {
    Columns pieces[kSlotsAtOnce];
    // Rows in order need not wait for the ids, unless most may be other ranks'.
    const bool eager = in_order && args.expert_map == nullptr;
#pragma unroll
    for (int i = 0; i < kSlotsAtOnce; ++i) {
      if (eager && first + i < end) pieces[i] = load(args.rows, (first + i) * args.rows_stride);
    }
    const int route = first + Lane();
    const bool looks = Lane() < kSlotsAtOnce && route < end;
    const float own_weight = looks ? WeightOf(args, route) : 0;
    const int32_t own_row = looks ? RowOf(args, route) : -1;
    const uint32_t kept = __ballot_sync(kAllLanes, own_row >= 0);
    if (!eager) {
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
      for (int j = 0; j < kWidth; ++j) sums[j] += weight * static_cast<float>(pieces[i].at[j]);
    }
  }
  Columns result;
#pragma unroll
  for (int j = 0; j < kWidth; ++j) {
    const float scaled = sums[j] * args.scale;
    result.at[j] = Narrow<Element>(
        args.shared != nullptr ? scaled + static_cast<float>(shared.at[j]) : scaled);
  }
  if (wanted != column) return;
  *reinterpret_cast<Columns*>(static_cast<Element*>(args.sums) + int64_t{token} * args.hidden +
                              column) = result;
}

template <class Element>
auto SumRowsOf(bool aligned) {
  return aligned ? SumRows<Element, 16 / sizeof(Element)> : SumRows<Element, 1>;
}

auto KernelFor(DType dtype, bool aligned) {
  if (dtype == DType::kFloat32) return SumRowsOf<float>(aligned);
  return dtype == DType::kFloat16 ? SumRowsOf<__half>(aligned) : SumRowsOf<__nv_bfloat16>(aligned);
}

}  // namespace

cudaError_t LoadSumKernels(const GpuInfo& gpu) {
  for (const DType dtype : {DType::kFloat32, DType::kFloat16, DType::kBfloat16}) {
    const cudaError_t error = LoadKernels(gpu, KernelFor(dtype, false), KernelFor(dtype, true));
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
  return Launch(KernelFor(args.dtype, aligned), {args.tokens * parts, kWarps}, queue, args,
                Divisor(parts));
}

}  // namespace moeroute::kernels
