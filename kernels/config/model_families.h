// A config.json does not describe its router in full: the rest is in the code for its model_type.
// A Family says what that code does.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "kernels/options.h"

namespace moeroute::kernels {

// What a family makes of a field. The file may spell it in any of the usual ways.
template <class T>
struct Setting {
  enum Heed : uint8_t {
    kObeyed,    // `value` is the default.
    kIgnored,   // `value` holds whatever the file says.
    kInsisted,  // Another value is refused: the model's implementations disagree on it, or lack it.
  };

  T value;
  Heed heed = kObeyed;
};

// How its router differs from a plain top-k of scores, beyond its settings.
enum class Kind : uint8_t {
  kPlain,
  kOnLogits,
  kBiasedLogits,
  kTop2Groups,   // DeepSeek-V3's.
  kMaxGroups,    // DeepSeek-V2's, if topk_method says so.
  kEachGroup,    // With router_n_groups.
  kSparseMixer,  // With router_jitter_noise.
  kSharedLogits,
  kHashedAtFirst,  // In the first num_hash_layers.
  kFlooredSum,     // By moe_norm_min. Lists are by modality.
  kNormOfOrder,    // It divides by the norm that moe_normalize_expert_weights names.
  kZeroExperts,    // zero_expert_num more.
  kSkipExpert,     // One more.
  kBiasSpace,      // As moe_router_bias_space says.
  kCappedLogits,   // By moe_router_logit_softcapping.
  kScaledLogits,   // By output_multiplier.
  kCapacity,       // Refused.
};

struct Family {
  // Its model_types, with spaces between them and without any "_text".
  std::string_view types;
  Kind kind;
  Setting<ScoringFunc> scoring;
  // Defaults, or 0 if the file must say.
  int64_t experts;
  int64_t topk;
  Setting<bool> renormalize;
  Setting<double> scale = {1, Setting<double>::kIgnored};
  Setting<int64_t> dense_layers = {0};  // At the start, unless a list gives each layer's kind.
  double epsilon = 0;
  int64_t groups = 1;  // Defaults, for a kind that has groups.
  int64_t kept_groups = 1;
  // By default the last layer of each period has a router.
  int64_t period = 1;
  int64_t place_in_period = -1;
  int64_t mlp_only_layers = 0;     // The first so many, if the file does not list them.
  const char* experts_field = "";  // It counts before the usual spellings.
  const char* kinds_field = "mlp_layer_types";
  const char* switch_field = nullptr;  // The model is dense unless this is true.
  bool needs_expert_scale = false;
  std::string_view architecture;  // How its name starts, for a file without a known type.
  std::string_view note;          // For docs/models.md.
};

std::span<const Family> Families();
// The table in docs/models.md.
std::string FamiliesInMarkdown();

}  // namespace moeroute::kernels
