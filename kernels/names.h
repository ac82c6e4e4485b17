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

inline Names NamesOf(DType /*unused*/) {
  static constexpr std::array<std::string_view, 8> kNames = {
      "float32", "float16", "bfloat16", "int32", "uint32", "int64", "uint8", "bool"};
  return kNames;
}

inline Names NamesOf(ScoringFunc /*unused*/) {
  static constexpr std::array<std::string_view, 4> kNames = {"none", "sigmoid", "softmax",
                                                             "sqrtsoftplus"};
  return kNames;
}

inline Names NamesOf(GroupScore /*unused*/) {
  static constexpr std::array<std::string_view, 2> kNames = {"top2_sum", "max"};
  return kNames;
}

inline Names NamesOf(Rule /*unused*/) {
  static constexpr std::array<std::string_view, 4> kNames = {"topk", "biased_logits", "each_group",
                                                             "sparse_mixer"};
  return kNames;
}

inline Names NamesOf(ReplicaChoice /*unused*/) {
  static constexpr std::array<std::string_view, 2> kNames = {"hash", "least_loaded"};
  return kNames;
}

inline Names NamesOf(Precision /*unused*/) {
  static constexpr std::array<std::string_view, 2> kNames = {"fp32", "input"};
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
