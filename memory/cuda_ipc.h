// CUDA IPC handles, for GPU memory that exists already. They need a shared PID namespace, and
// cannot be opened by the process that made them.
#pragma once

#include <string>

#include "memory/region.h"

namespace moeroute::memory {

// A whole cudaMalloc() block, of which a caching allocator's tensor is a part.
struct CudaAllocation {
  uint64_t id = 0;  // Never reused in this process, unlike the address.
  char* base = nullptr;
  uint64_t size = 0;
};

// Fails for memory that has no IPC handle: VMM (PyTorch's expandable segments), pools, managed.
absl::StatusOr<CudaAllocation> FindIpcAllocation(const Tensor& tensor);
absl::StatusOr<std::string> ExportIpc(const CudaAllocation& allocation, Device gpu);

// Maps the first `size` bytes of a peer's allocation, which must be on `gpu`.
absl::StatusOr<Region> ImportIpc(std::string_view handle, uint64_t size, Device gpu);

}  // namespace moeroute::memory
