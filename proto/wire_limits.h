// Past any of these the server answers RESOURCE_EXHAUSTED.
#pragma once

#include <absl/time/time.h>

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
inline constexpr uint64_t kMaxPendingDescriptors = 32;
inline constexpr uint64_t kMaxLanes = 64;

// Outside these it answers INVALID_ARGUMENT. The shortest bounds how often an idle server wakes.
inline constexpr absl::Duration kMinLaneTimeout = absl::Milliseconds(1);
inline constexpr absl::Duration kMaxLaneTimeout = absl::Seconds(10);

}  // namespace moeroute::proto
