#pragma once

#include "memory/region.h"

namespace moeroute::memory {

// `region` as `device` addresses it. Host memory is pinned for a GPU until the result goes, which
// must be after the last kernel that uses it. A mapping can be pinned only once at a time.
absl::StatusOr<Region> SeenFrom(Device device, const Region& region);

}  // namespace moeroute::memory
