// Shared host memory: a memfd sealed against shrinking, so that no peer can make us take SIGBUS.
#pragma once

#include "memory/region.h"

namespace moeroute::memory {

// The pages are reserved now: a shortage is an error here rather than a fault later.
absl::StatusOr<Shareable> CreateHost(uint64_t size);

// Maps the first `size` bytes of a peer's memfd.
absl::StatusOr<Region> ImportHost(const Descriptor& descriptor, uint64_t size);

}  // namespace moeroute::memory
