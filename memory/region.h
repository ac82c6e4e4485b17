#pragma once

#include <absl/status/statusor.h>

#include <cstdint>
#include <memory>
#include <string_view>

#include "kernels/tensor.h"
#include "memory/descriptor.h"

namespace moeroute::memory {

// Mapped memory. It is unmapped when the last copy goes.
struct Region {
  // The address of `bytes` at `offset`, or OutOfRange with a message that names `field`.
  absl::StatusOr<void*> Slice(std::string_view field, uint64_t offset, uint64_t bytes) const;

  template <class T>
  T* as() const {
    return static_cast<T*>(data.get());
  }

  std::shared_ptr<void> data;
  uint64_t size = 0;
  Device device;
};

// New memory, and the descriptor by which another process maps it.
struct Shareable {
  Region region;
  Descriptor descriptor;
};

}  // namespace moeroute::memory
