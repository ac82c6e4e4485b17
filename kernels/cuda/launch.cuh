#pragma once

#include <cstdint>

#include "kernels/cuda/gpu.h"

namespace moeroute::kernels {

inline constexpr int kWarpSize = 32;
inline constexpr uint32_t kAllLanes = 0xFFFFFFFF;

struct LaunchShape {
  int blocks = 1;
  int warps = 1;
  int shared_bytes = 0;
  bool one_cluster = false;
  int copies = 1;   // Of all that, side by side. blockIdx.y tells them apart.
  int repeats = 1;  // Likewise, but along blockIdx.x, which may pass 65,535.
};

// The kernel may start while the one before it still runs. It must call AwaitEarlierKernels()
// before it touches global memory that an unfinished kernel may use.
template <class... Parameters>
cudaError_t Launch(void (*kernel)(Parameters...), const LaunchShape& shape, const Queue& queue,
                   const std::type_identity_t<Parameters>&... arguments) {
  cudaLaunchAttribute attributes[2] = {};
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].id = cudaLaunchAttributeClusterDimension;
  attributes[1].val.clusterDim = {static_cast<unsigned>(shape.blocks), 1, 1};
  const unsigned used = shape.one_cluster && shape.blocks > 1 ? 2 : 1;
  const cudaLaunchConfig_t config = {.gridDim = dim3(shape.blocks * shape.repeats, shape.copies),
                                     .blockDim = dim3(shape.warps * kWarpSize),
                                     .dynamicSmemBytes = static_cast<size_t>(shape.shared_bytes),
                                     .stream = queue.stream,
                                     .attrs = attributes,
                                     .numAttrs = queue.gpu.has_clusters ? used : 0};
  return cudaLaunchKernelEx(&config, kernel, arguments...);
}

// Loads kernels now, since loading one later can stall every stream, and lifts their limit on
// shared memory.
template <class... Kernels>
cudaError_t LoadKernels(const GpuInfo& gpu, Kernels... kernels) {
  for (const void* kernel : {reinterpret_cast<const void*>(kernels)...}) {
    const cudaError_t error = cudaFuncSetAttribute(
        kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, gpu.max_shared_bytes);
    if (error != cudaSuccess) return error;
  }
  return cudaSuccess;
}

// Lets the next kernel's blocks take their places.
__device__ __forceinline__ void AdmitLaterKernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Waits until everything earlier in the stream has finished and is visible. Then, not sooner, it
// may let the next kernel's blocks take their places; they make the same wait. A kernel that leaves
// them no room must not: they would crowd onto the first multiprocessors to come free.
__device__ __forceinline__ void AwaitEarlierKernels(bool leaves_room = true) {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
  if (leaves_room) AdmitLaterKernels();
}

// Unlike a load it may come before AwaitEarlierKernels(), since L2 is never out of date.
__device__ __forceinline__ void PrefetchToL2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(address)));
}

// After that wait: whether a kernel with this optional switch has nothing to do.
__device__ __forceinline__ bool SwitchedOff(const int32_t* only_if) {
  return only_if != nullptr && *only_if == 0;
}

// The block's shared memory from `offset` on, which is the same throughout the warp. The shuffle
// keeps the compiler from working the address out anew, slowly, at each use.
__device__ __forceinline__ char* SharedMemory(int offset = 0) {
  extern __shared__ __align__(16) char shared_memory[];
  const auto address = static_cast<uint32_t>(__cvta_generic_to_shared(shared_memory + offset));
  return static_cast<char*>(__cvta_shared_to_generic(__shfl_sync(kAllLanes, address, 0)));
}

__device__ __forceinline__ uint64_t Nanoseconds() {
  uint64_t now = 0;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

__device__ __forceinline__ int Lane() { return static_cast<int>(threadIdx.x % kWarpSize); }
// Read from one lane, so that the compiler knows it to be the same throughout the warp.
__device__ __forceinline__ int Warp() { return __shfl_sync(kAllLanes, threadIdx.x / kWarpSize, 0); }
__device__ __forceinline__ uint32_t LowerLanes() { return (1U << Lane()) - 1; }

// The sum of this lane's value and those of the lower ones.
__device__ __forceinline__ int32_t SumThroughLane(int32_t value) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const int32_t lower = __shfl_up_sync(kAllLanes, value, distance);
    if (Lane() >= distance) value += lower;
  }
  return value;
}

constexpr int AlignShared(int bytes) { return (bytes + 15) / 16 * 16; }

}  // namespace moeroute::kernels
