// Communication in a grid that is one cluster of several blocks. Before sm_90 there is no such
// grid.
#pragma once

#include <cooperative_groups.h>

#include "kernels/cuda/launch.cuh"

namespace moeroute::kernels {

// A barrier that also makes each block's writes to global memory visible to the others.
__device__ __forceinline__ void SyncCluster() {
#if __CUDA_ARCH__ >= 900
  cooperative_groups::cluster_group::sync();
#else
  __syncthreads();
#endif
}

// The same place in another block's shared memory. That block must have started, and not ended.
template <class T>
__device__ __forceinline__ T* SharedOf(int block, T* own) {
#if __CUDA_ARCH__ >= 900
  return cooperative_groups::cluster_group::map_shared_rank(own, block);
#else
  return own;
#endif
}

// Completes an array that every block has in shared memory, and of which each has written a part.
// Unlike stores followed by SyncCluster(), this does not wait for earlier stores to global memory.
class AllGather {
 public:
  // Every thread comes here at the start of the kernel. `arrivals` is 8 bytes of shared memory.
  __device__ __forceinline__ explicit AllGather(char* arrivals)
      : arrivals_(__cvta_generic_to_shared(arrivals)) {
#if __CUDA_ARCH__ >= 900
    if (gridDim.x == 1) return;
    if (threadIdx.x == 0) {
      asm volatile(
          "mbarrier.init.shared::cta.b64 [%0], 1; fence.mbarrier_init.release.cluster;" ::"r"(
              arrivals_)
          : "memory");
    }
    __syncwarp();
    asm volatile("barrier.cluster.arrive.relaxed.aligned;");
#endif
  }

  // Once, before Run() and any other barrier of the cluster.
  __device__ __forceinline__ void AwaitOtherBlocks() const {
#if __CUDA_ARCH__ >= 900
    if (gridDim.x > 1) asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
#endif
  }

  // This block's part is from `first` to `end`. It must have a warp for each block. `earlier_runs`
  // have each been followed by SyncCluster().
  __device__ __forceinline__ void Run(int32_t* values, int size, int first, int end,
                                      uint32_t earlier_runs) const {
#if __CUDA_ARCH__ >= 900
    if (gridDim.x == 1) return;
    __syncthreads();
    const uint32_t block = threadIdx.x / kWarpSize;
    if (block < gridDim.x && block != blockIdx.x) {
      const uint32_t theirs = InBlock(block, __cvta_generic_to_shared(values));
#pragma unroll 1
      for (int i = first + Lane(); i < end; i += kWarpSize) {
        asm volatile(
            "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(
                theirs + 4 * i),
            "r"(values[i]), "r"(InBlock(block, arrivals_))
            : "memory");
      }
    } else if (block == blockIdx.x && Lane() == 0) {
      asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(arrivals_),
                   "r"(4 * (size - max(end - first, 0)))
                   : "memory");
    }
    // A barrier among blocks that run together: it waits for nothing outside this kernel.
    asm volatile(
        "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done "
        "bra again; }" ::"r"(arrivals_),
        "r"(earlier_runs % 2)
        : "memory");
#endif
  }

 private:
#if __CUDA_ARCH__ >= 900
  static __device__ __forceinline__ uint32_t InBlock(uint32_t block, uint32_t address) {
    asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(block));
    return address;
  }
#endif

  uint32_t arrivals_;
};

}  // namespace moeroute::kernels
