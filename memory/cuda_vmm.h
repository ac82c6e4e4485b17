// GPU memory shared by a CUDA VMM descriptor. It crosses namespaces and outlives its exporter.
#pragma once

#include "memory/region.h"

namespace moeroute::memory {

// Rounds `size` up to the GPU's granularity.
absl::StatusOr<Shareable> CreateVmm(uint64_t size, Device gpu);

// Maps a peer's allocation, which must be on `gpu` and have exactly `size` bytes.
absl::StatusOr<Region> ImportVmm(const Descriptor& descriptor, uint64_t size, Device gpu);

}  // namespace moeroute::memory
