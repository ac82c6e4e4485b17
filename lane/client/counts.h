#pragma once

#include <memory>
#include <mutex>

#include "lane/client/endpoint.h"
#include "lane/client/shared_memory.h"

namespace moeroute::lane {

// Reads a lane's stats off its device. Kernels do not write them to the host, which would add a
// microsecond to each step. Thread-safe, and waits for no step.
class CountReader {
 public:
  static absl::StatusOr<std::unique_ptr<CountReader>> Open(Endpoint& endpoint,
                                                           const OwnerState::Counts* counts);

  // If the GPU has failed, these are the last that were read.
  LaneStats Read(const SharedMemory& memory);

 private:
  CountReader() = default;

  std::mutex mutex_;
  Device device_;
  const OwnerState::Counts* on_device_ = nullptr;
  OwnerState::Counts* copy_ = nullptr;  // Pinned, for a GPU.
  std::shared_ptr<CUstream_st> stream_;
};

}  // namespace moeroute::lane
