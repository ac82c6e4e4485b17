// Past any of these the server answers RESOURCE_EXHAUSTED.
#pragma once

#include <cstdint>

namespace moeroute::proto {

inline constexpr int kMaxMessageBytes = 256 << 20;
inline constexpr int64_t kMaxInlineBytes =
    kMaxMessageBytes - (64 << 10);  // Of a message's tensors.

// A session's.
inline constexpr uint64_t kMaxBuffers = 1024;
inline constexpr uint64_t kMaxPlans = 1024;
inline constexpr uint64_t kMaxBufferBytes = uint64_t{64} << 30;
inline constexpr uint64_t kMaxPlanBytes = uint64_t{1} << 30;
inline constexpr uint64_t kMaxPendingDescriptors = 16;

}  // namespace moeroute::proto
