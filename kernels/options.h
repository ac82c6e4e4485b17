#pragma once

#include <cstdint>

namespace moeroute {

// How a logit becomes a score.
enum class ScoringFunc : int32_t {
  kNone,  // The input holds scores already.
  kSigmoid,
  kSoftmax,
  kSqrtSoftplus,  // Not with groups.
};

// How a group of experts is scored.
enum class GroupScore : int32_t {
  kAuto = -1,  // kTop2Sum if a bias is given, else kMax.
  kTop2Sum,
  kMax,
};

// What grouped top-k rounds scores, biases and their sums to.
enum class Precision : int32_t {
  kFp32,
  kInput,  // The dtype of the scores. With 16 bits this changes which experts are chosen.
};

}  // namespace moeroute
