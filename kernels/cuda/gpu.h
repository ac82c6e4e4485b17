#pragma once

#include <cuda_runtime_api.h>

namespace moeroute::kernels {

// What choosing a kernel needs to know of a GPU.
struct GpuInfo {
  int multiprocessors = 0;
  int max_shared_bytes = 0;   // A block.
  bool has_clusters = false;  // And programmatic dependent launch: sm_90 and later.
  bool is_hopper = false;     // sm_90, which alone runs code for sm_90a.
};

// Where to launch. The GPU must be the current one.
struct Queue {
  GpuInfo gpu;
  cudaStream_t stream = nullptr;
};

}  // namespace moeroute::kernels
