// Past any of these the server answers RESOURCE_EXHAUSTED.
#pragma once

#include <cstdint>

namespace moeroute::transport {

inline constexpr int kMaxMessageBytes = 256 << 20;
inline constexpr int64_t kMaxInlineBytes =
    kMaxMessageBytes - (64 << 10);  // Of a message's tensors.

// A client may send so much of a request before the server reads it. One that has no more says so,
// by this key in its metadata, and does not wait behind longer ones.
inline constexpr int kShortRequestBytes = 512 << 10;
inline constexpr const char* kShortRequestKey = "moeroute-short";

// A client of replicas pings so often while it has calls, to find those that no longer answer.
inline constexpr int kBetweenPingsMs = 5000;

struct Limit {
  uint64_t count;
  uint64_t bytes = 0;
};

struct Limits {
  Limit descriptors;  // Those that are not registered yet.
  Limit buffers;
  Limit plans;  // The bytes are their constants'.
  Limit lanes;  // And their rings'.
  Limit calls;  // In flight.
};

inline constexpr uint64_t kGiB = 1 << 30;
inline constexpr Limits kSessionLimits = {
    {80}, {1024, 64 * kGiB}, {1024, kGiB}, {64, 64 * kGiB}, {64}};
// All buffers and rings stay within Linux's default of 65,530 mappings.
inline constexpr Limits kServerLimits = {
    {4096}, {16384, 1024 * kGiB}, {65536, 4 * kGiB}, {1024, 64 * kGiB}, {256}};
inline constexpr Limit kSessions = {2048};
inline constexpr Limit kReadings = {16};  // GetActivity's, so that a full server can be watched.
inline constexpr Limit kStandardCalls = {32};  // To gRPC's health and reflection services.
inline constexpr Limit kInlineOutputs = {UINT64_MAX, 2 * kGiB};  // Of the calls in flight.

}  // namespace moeroute::transport
