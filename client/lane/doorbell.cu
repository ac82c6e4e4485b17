#include "client/lane/doorbell.h"

#include "kernels/cuda/launch.cuh"

namespace moeroute::client {
namespace {

constexpr int kWarps = 32;
constexpr int kThreads = kWarps * kernels::kWarpSize;

// Calls store(index, unit) for `rows` rows of `width` units, several loads at a time.
template <class Unit, class Store>
__device__ __forceinline__ void ForUnits(const char* from, int64_t stride_bytes, uint32_t rows,
                                         uint32_t width, Store store) {
  constexpr int kAtOnce = 4;
  const uint32_t count = rows * width;
  for (uint32_t first = threadIdx.x; first < count; first += kAtOnce * kThreads) {
    Unit units[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const uint32_t at = first + i * kThreads;
      if (at < count)
        units[i] =
            __ldcv(reinterpret_cast<const Unit*>(from + at / width * stride_bytes) + at % width);
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + i * kThreads < count) store(first + i * kThreads, units[i]);
    }
  }
}

template <class Unit>
__device__ void Copy(const InputCopy& copy, int rows, char* own, char* servers) {
  ForUnits<Unit>(copy.from, copy.stride_bytes, rows, copy.row_bytes / sizeof(Unit),
                 [&](uint32_t at, Unit unit) {
                   if (own != nullptr) reinterpret_cast<Unit*>(own + copy.offset)[at] = unit;
                   if (servers != nullptr)
                     reinterpret_cast<Unit*>(servers + copy.offset)[at] = unit;
                 });
}

__global__ void __launch_bounds__(kThreads)
    Submit(const Doorbell doorbell, const Submission submission) {
  kernels::AwaitEarlierKernels();
  const int32_t live = kernels::LiveRows(submission.live_rows, submission.rows);
  proto::ClientState& protocol = doorbell.state->protocol;
  const bool posts = __syncthreads_or(threadIdx.x == 0 && protocol.Begin(*doorbell.answer));
  char* const servers = posts ? doorbell.server_inputs : nullptr;
#pragma unroll
  for (const InputCopy& copy : submission.copies) {
    char* const own = copy.from == doorbell.inputs + copy.offset ? nullptr : doorbell.inputs;
    if (copy.from == nullptr || (own == nullptr && servers == nullptr)) continue;
    if ((reinterpret_cast<uintptr_t>(copy.from) | copy.stride_bytes | copy.row_bytes) %
            sizeof(uint4) ==
        0) {
      Copy<uint4>(copy, live, own, servers);
    } else {
      Copy<uint8_t>(copy, live, own, servers);
    }
  }
  __syncthreads();
  if (threadIdx.x != 0) return;
  *reinterpret_cast<int32_t*>(doorbell.inputs) = live;
  if (servers != nullptr) *reinterpret_cast<int32_t*>(servers) = live;
  // After the barrier, its release covers the other threads' copies too.
  if (posts) protocol.Post(*doorbell.mailbox, submission.content);
}

__device__ __forceinline__ uint64_t Nanoseconds() {
  uint64_t now = 0;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

__global__ void __launch_bounds__(kThreads) Wait(const Doorbell doorbell, const uint32_t units) {
  // Blocks that waited for this one could take the room that the server's kernels need.
  kernels::AwaitEarlierKernels(/*leaves_room=*/false);
  bool routed = false;
  if (threadIdx.x == 0) {
    proto::ClientState protocol = doorbell.state->protocol;
    const uint64_t start = Nanoseconds();
    routed = protocol.Await(*doorbell.answer,
                            [&] { return Nanoseconds() - start > doorbell.timeout_ns; });
    *doorbell.state = {protocol, !routed};
    if (!routed && doorbell.fall_back_to_no_rows) *reinterpret_cast<int32_t*>(doorbell.inputs) = 0;
    doorbell.counts->served = protocol.counts.served;
    doorbell.counts->fallbacks = protocol.counts.fallbacks;
    doorbell.counts->refused = protocol.counts.refused;
  }
  if (!__syncthreads_or(routed)) return;
  ForUnits<uint4>(doorbell.slot, sizeof(uint4), units, 1, [&](uint32_t at, uint4 unit) {
    reinterpret_cast<uint4*>(doorbell.outputs)[at] = unit;
  });
}

}  // namespace

cudaError_t LoadDoorbellKernels() { return kernels::LoadKernels({}, Submit, Wait); }

cudaError_t LaunchSubmit(const Doorbell& doorbell, const Submission& submission,
                         const kernels::Queue& queue) {
  return kernels::Launch(Submit, {1, kWarps}, queue, doorbell, submission);
}

cudaError_t LaunchWait(const Doorbell& doorbell, int64_t output_bytes,
                       const kernels::Queue& queue) {
  return kernels::Launch(Wait, {1, kWarps}, queue, doorbell, output_bytes / sizeof(uint4));
}

}  // namespace moeroute::client
