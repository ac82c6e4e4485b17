// GPU memory shared by a CUDA VMM descriptor. It crosses namespaces and outlives its exporter.
#pragma once

#include "memory/region.h"

namespace moeroute::memory {

// Rounds `size` up to the GPU's granularity.
absl::StatusOr<Shareable> CreateVmm(uint64_t size, Device gpu);

// Maps another process's allocation of exactly `size` bytes for `gpu`. It must be on that GPU or,
// with `on_peer`, on one that it can reach.
absl::StatusOr<Region> ImportVmm(const Descriptor& descriptor, uint64_t size, Device gpu,
                                 bool on_peer = false);

}  // namespace moeroute::memory
