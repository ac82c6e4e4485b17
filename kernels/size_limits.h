#pragma once

#include <cstdint>

namespace moeroute {

inline constexpr int64_t kMaxExperts = 4096;  // Replicas and shared experts included.
inline constexpr int64_t kMaxTokens = 1 << 20;
inline constexpr int64_t kMaxRoutes = 1 << 26;  // Tokens times experts a token.
inline constexpr int64_t kMaxOutputElements = 1 << 28;
inline constexpr int64_t kMaxRowElements = int64_t{1} << 33;  // In an output of hidden states.
inline constexpr int64_t kMaxHiddenSize = 32768;
inline constexpr int64_t kMaxLayers = 1024;
inline constexpr int64_t kMaxRebalancedSlots = 1 << 18;  // In all layers.
inline constexpr int64_t kMaxSpreadRanks = 1024;         // With least_loaded.
inline constexpr int64_t kMaxGroups = 32;
inline constexpr int64_t kMaxGroupedTopk = 32;

}  // namespace moeroute
