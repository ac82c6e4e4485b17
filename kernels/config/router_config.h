#pragma once

#include <absl/status/statusor.h>

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "kernels/options.h"

namespace moeroute {

// How a MoE layer chooses its experts.
struct RouterConfig {
  // Reads a Hugging Face config.json; `path` may also be the model's folder. Refuses a dense model
  // and a model_type whose router is not known. Without `layer`, gives the router of the layers
  // that rank their experts; with it, refuses a layer that is not MoE. See docs/models.md.
  static absl::StatusOr<RouterConfig> FromFile(const std::string& path,
                                               std::optional<int64_t> layer = std::nullopt);
  static absl::StatusOr<RouterConfig> FromJson(std::string_view json,
                                               std::optional<int64_t> layer = std::nullopt);

  bool operator==(const RouterConfig&) const = default;

  int64_t num_experts = 0;
  int64_t topk = 0;
  int64_t num_expert_group = 1;  // Above 1, GroupedTopk's rules apply; otherwise FlatTopk's.
  int64_t topk_group = 1;
  ScoringFunc scoring_func = ScoringFunc::kSoftmax;
  GroupScore group_score = GroupScore::kAuto;
  bool renormalize = false;
  double routed_scaling_factor = 1;
  bool select_on_logits = false;
  bool hash_routing = false;  // As TopkHash.

  // `renormalize` divides by max(sum + epsilon, floor). With groups the epsilon is at least 1e-20.
  double renormalize_epsilon = 0;
  double renormalize_floor = 0;
  Rule rule = Rule::kTopk;
  double jitter = 0;  // Of kSparseMixer.
  // So many more logits end each row. They are of shared experts, which are weighed with the picks.
  int64_t num_shared_logits = 0;
  // Before all else a logit is multiplied by the scale, and then becomes cap * tanh(x / cap).
  double logit_scale = 1;
  double logit_softcap = 0;         // 0 for none.
  bool needs_expert_scale = false;  // The model has one in its checkpoint.
};

}  // namespace moeroute
