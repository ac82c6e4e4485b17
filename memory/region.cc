#include "memory/region.h"

#include <absl/strings/str_format.h>

namespace moeroute::memory {

absl::StatusOr<void*> Region::Slice(std::string_view field, uint64_t offset, uint64_t bytes) const {
  if (offset <= size && bytes <= size - offset) return static_cast<char*>(data.get()) + offset;
  return absl::OutOfRangeError(
      absl::StrFormat("%s must lie within its buffer (%d bytes), got %d bytes at offset_bytes %d",
                      field, size, bytes, offset));
}

}  // namespace moeroute::memory
