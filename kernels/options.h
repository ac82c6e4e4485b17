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

// How a router chooses and weighs. docs/operators.md has each in full.
enum class Rule : int32_t {
  kTopk,
  kBiasedLogits,  // Ranks by logit plus bias: Kolibri.
  kEachGroup,     // As many picks from every group: InternS1-Pro.
  kSparseMixer,   // A pick's weight is its share among the logits close to its own: PhiMoE.
};

// Which of its expert's replicas a route takes.
enum class ReplicaChoice : int32_t {
  kHash,         // By its token's row, as in vLLM.
  kLeastLoaded,  // So that the busiest rank has few of this call's routes.
};

// What grouped top-k rounds scores, biases and their sums to.
enum class Precision : int32_t {
  kFp32,
  kInput,  // The dtype of the scores. With 16 bits this changes which experts are chosen.
};

}  // namespace moeroute
