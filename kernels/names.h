// How enumerators are spelled in messages and in Python.
#pragma once

#include <array>
#include <span>
#include <string>
#include <string_view>

#include "kernels/dtype.h"
#include "kernels/options.h"

namespace moeroute::kernels {

// Indexed by enumerator. In every enum, -1 is reserved for "not given".
using Names = std::span<const std::string_view>;

#define MOEROUTE_NAME(enumerator, name, ...) name,
inline constexpr auto kDTypeNames =
    std::to_array<std::string_view>({MOEROUTE_DTYPES(MOEROUTE_NAME)});
#undef MOEROUTE_NAME

inline Names NamesOf(DType /*unused*/) { return kDTypeNames; }

inline Names NamesOf(ScoringFunc /*unused*/) {
  static constexpr auto kNames =
      std::to_array<std::string_view>({"none", "sigmoid", "softmax", "sqrtsoftplus"});
  return kNames;
}

inline Names NamesOf(GroupScore /*unused*/) {
  static constexpr auto kNames = std::to_array<std::string_view>({"top2_sum", "max"});
  return kNames;
}

inline Names NamesOf(Rule /*unused*/) {
  static constexpr auto kNames =
      std::to_array<std::string_view>({"topk", "biased_logits", "each_group", "sparse_mixer"});
  return kNames;
}

inline Names NamesOf(ReplicaChoice /*unused*/) {
  static constexpr auto kNames = std::to_array<std::string_view>({"hash", "least_loaded"});
  return kNames;
}

inline Names NamesOf(Precision /*unused*/) {
  static constexpr auto kNames = std::to_array<std::string_view>({"fp32", "input"});
  return kNames;
}

inline std::string NameIn(Names names, int value) {
  if (value == -1) return "nothing";
  return value >= 0 && value < std::ssize(names) ? std::string(names[value])
                                                 : std::to_string(value);
}

template <class Enum>
std::string NameOf(Enum value) {
  return NameIn(NamesOf(value), static_cast<int>(value));
}

}  // namespace moeroute::kernels
