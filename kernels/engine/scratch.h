#pragma once

#include <absl/status/statusor.h>
#include <cuda_runtime_api.h>

#include <cstddef>
#include <list>
#include <memory>
#include <mutex>

#include "kernels/tensor.h"

namespace moeroute::kernels {

// One GPU's temporary memory. Use it with that GPU current, and never destroy it: graphs call back.
class ScratchPool {
 public:
  absl::Status Open(Device gpu);

  // Memory for work that is queued on `stream` before the result is dropped. Under capture a
  // stream has one such block at a time.
  absl::StatusOr<std::shared_ptr<void>> Take(size_t bytes, cudaStream_t stream);

 private:
  // A graph gets plain memory, for as long as it or any copy of it lives. Allocation nodes would
  // cost microseconds on each replay, and keep one kernel from starting under the last.
  struct GraphBlock {
    void* data;
    size_t bytes;
    bool in_use = false;
    unsigned long long capture = 0;
    cudaStream_t stream = nullptr;
  };

  absl::StatusOr<void*> TakeForGraph(size_t bytes, cudaStream_t stream, unsigned long long capture);

  Device device_;
  cudaMemPool_t pool_ = nullptr;
  std::mutex mutex_;
  std::list<GraphBlock> graph_blocks_;
};

}  // namespace moeroute::kernels
