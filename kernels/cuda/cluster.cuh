// Communication among the blocks of a cluster. Before sm_90 there are no clusters.
#pragma once

#include <cooperative_groups.h>

#include "kernels/cuda/arrivals.cuh"

namespace moeroute::kernels {

// A barrier that also makes each block's writes to global memory visible to the others.
__device__ __forceinline__ void SyncCluster() {
#if __CUDA_ARCH__ >= 900
  cooperative_groups::cluster_group::sync();
#else
  __syncthreads();
#endif
}

// The two halves of a barrier that says no more than that all of a cluster's threads have come.
__device__ __forceinline__ void TellOtherBlocks() {
  __syncwarp();
  MOEROUTE_SM90_ASM("barrier.cluster.arrive.relaxed.aligned;");
}

__device__ __forceinline__ void AwaitOtherBlocks() {
  MOEROUTE_SM90_ASM("barrier.cluster.wait.aligned;" :: : "memory");
}

// Lets a cluster's blocks send to each other, each of which expects its bytes from one thread.
// Every thread comes here at the start of the kernel, and to AwaitOtherBlocks() before it sends,
// waits, or comes to any other barrier of the cluster.
__device__ __forceinline__ void OpenToOtherBlocks(const Arrivals& arrivals) {
  if (threadIdx.x == 0) arrivals.Create(1);
  TellOtherBlocks();
}

// Completes an array that every block has in shared memory, and of which each has written a part.
// The grid is one cluster. Unlike stores followed by SyncCluster(), this does not wait for earlier
// stores to global memory.
class AllGather {
 public:
  // Every thread comes here at the start of the kernel. `arrivals` is 8 bytes of shared memory.
  __device__ __forceinline__ explicit AllGather(char* arrivals) : arrivals_(arrivals) {
    if (gridDim.x > 1) OpenToOtherBlocks(arrivals_);
  }

  // Once, before Run() and any other barrier of the cluster.
  __device__ __forceinline__ void AwaitOtherBlocks() const {
    if (gridDim.x > 1) kernels::AwaitOtherBlocks();
  }

  // This block's part is from `first` to `end`. It must have a warp for each block. `earlier_runs`
  // have each been followed by SyncCluster().
  __device__ __forceinline__ void Run(int32_t* values, int size, int first, int end,
                                      uint32_t earlier_runs) const {
    if (gridDim.x == 1) return;
    __syncthreads();
    const uint32_t block = threadIdx.x / kWarpSize;
    if (block < gridDim.x && block != blockIdx.x) {
#pragma unroll 1
      for (int i = first + Lane(); i < end; i += kWarpSize)
        arrivals_.Send(block, values + i, values[i]);
    } else if (block == blockIdx.x && Lane() == 0) {
      arrivals_.ArriveAndExpect(4 * (size - max(end - first, 0)));
    }
    arrivals_.Await(earlier_runs);
  }

 private:
  Arrivals arrivals_;
};

}  // namespace moeroute::kernels
