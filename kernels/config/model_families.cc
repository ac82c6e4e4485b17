// A config.json does not describe its router in full: the rest is in the code for its model_type.
// So each family has a reader, and a field that is left out gets that family's default.
#include "kernels/config/model_families.h"

#include <absl/strings/escaping.h>
#include <absl/strings/match.h>
#include <absl/strings/str_join.h>

#include <algorithm>
#include <map>

#include "kernels/names.h"
#include "kernels/status.h"

namespace moeroute::kernels {
namespace {

using enum ScoringFunc;

std::string Quoted(std::string_view text) {
  return absl::StrCat("\"", absl::CHexEscape(text.substr(0, 60)), "\"");
}

// Refuses a file that asks for another value than the one that its family's code implements.
void Expect(ModelJson& model, ModelJson::Spellings names, const std::string& value) {
  const std::string actual = model.Text(names, value);
  if (actual == value) return;
  model.Refuse(Invalid("%s must be %s for this model_type, got %s", *names.begin(), Quoted(value),
                       Quoted(actual)));
}

RouterConfig Plain(ModelJson& model, ScoringFunc scoring, bool renormalize) {
  Expect(model, {"scoring_func", "moe_router_activation_func"}, NameOf(scoring));
  return {.num_experts = model.Integer({"n_routed_experts", "num_experts", "num_local_experts"}),
          .topk = model.Integer({"num_experts_per_tok", "num_experts_per_token"}),
          .scoring_func = scoring,
          .renormalize = renormalize};
}

RouterConfig OnLogits(RouterConfig config) {
  config.select_on_logits = true;
  return config;
}

void ReadGroups(ModelJson& model, GroupScore score, RouterConfig& config) {
  config.num_expert_group = model.Integer({"n_group", "num_expert_group"});
  config.topk_group = model.Integer({"topk_group"});
  if (config.num_expert_group > 1) config.group_score = score;
}

RouterConfig DeepseekV2(ModelJson& model) {
  RouterConfig config = Plain(model, kSoftmax, false);
  if (model.Flag({"norm_topk_prob"}, false)) {
    model.Refuse(
        Invalid("norm_topk_prob must be false for deepseek_v2, whose implementations "
                "disagree on what it means, got true"));
  }
  config.routed_scaling_factor = model.Number({"routed_scaling_factor"}, 1);
  if (model.Text({"topk_method"}, "greedy") == "greedy") return config;
  Expect(model, {"topk_method"}, "group_limited_greedy");
  ReadGroups(model, GroupScore::kMax, config);
  return config;
}

// The family's members differ in their defaults, so groups and scale are required.
RouterConfig DeepseekV3(ModelJson& model) {
  RouterConfig config =
      Plain(model, kSigmoid, model.Flag({"norm_topk_prob", "moe_renormalize"}, true));
  Expect(model, {"topk_method"}, "noaux_tc");
  config.routed_scaling_factor = model.Number({"routed_scaling_factor"});
  ReadGroups(model, GroupScore::kTop2Sum, config);
  return config;
}

RouterConfig DeepseekV4(ModelJson& model) {
  RouterConfig config = Plain(model, kSqrtSoftplus, true);
  config.routed_scaling_factor = model.Number({"routed_scaling_factor"});
  return config;
}

template <bool kRenormalizeByDefault>
RouterConfig Qwen(ModelJson& model) {
  return Plain(model, kSoftmax, model.Flag({"norm_topk_prob"}, kRenormalizeByDefault));
}

RouterConfig Mixtral(ModelJson& model) { return Plain(model, kSoftmax, true); }
RouterConfig MiniMax(ModelJson& model) { return Plain(model, kSigmoid, true); }
RouterConfig GptOss(ModelJson& model) { return OnLogits(Mixtral(model)); }
RouterConfig Llama4(ModelJson& model) { return OnLogits(Plain(model, kSigmoid, false)); }

using Reader = RouterConfig (*)(ModelJson&);

const std::map<std::string, Reader>& Families() {
  static const auto& families = *new std::map<std::string, Reader>{
      {"deepseek_v2", DeepseekV2}, {"deepseek_v3", DeepseekV3}, {"deepseek_v32", DeepseekV3},
      {"deepseek_v4", DeepseekV4}, {"glm4_moe", DeepseekV3},    {"glm4_moe_lite", DeepseekV3},
      {"glm_moe_dsa", DeepseekV3}, {"gpt_oss", GptOss},         {"granitemoe", GptOss},
      {"kimi_k2", DeepseekV3},     {"kimi_linear", DeepseekV3}, {"llama4_text", Llama4},
      {"minimax_m2", MiniMax},     {"mixtral", Mixtral},        {"nemotron_h", DeepseekV3},
      {"olmoe", Qwen<false>},      {"qwen2_moe", Qwen<false>},  {"qwen3_moe", Qwen<false>},
      {"qwen3_next", Qwen<true>}};
  return families;
}

bool Lists(ModelJson& model, const char* name, int64_t layer) {
  return std::ranges::count(model.List(name), absl::StrCat(layer)) > 0;
}

// What a list with an entry a layer says of this one; empty if the file has no such list.
std::string KindOf(ModelJson& model, int64_t layer) {
  for (const char* name : {"mlp_layer_types", "layers_block_type"}) {
    const std::vector<std::string> kinds = model.List(name);
    if (layer < std::ssize(kinds)) return kinds[layer];
  }
  const std::string pattern = model.Text({"hybrid_override_pattern"}, "");
  if (layer < std::ssize(pattern)) return pattern[layer] == 'E' ? "moe" : "dense";
  return "";
}

bool IsMoeLayer(ModelJson& model, int64_t layer) {
  const std::string kind = KindOf(model, layer);
  if (!kind.empty()) return kind == "sparse" || kind == "moe" || kind == "hash_moe";
  if (model.Has("moe_layers")) return Lists(model, "moe_layers", layer);
  const auto every = [&](ModelJson::Spellings names) {
    return std::max<int64_t>(model.Integer(names, 1), 1);
  };
  return layer >= model.Integer({"first_k_dense_replace"}, 0) &&
         layer % every({"moe_layer_freq"}) == 0 &&
         (layer + 1) % every({"decoder_sparse_step", "interleave_moe_layer_step"}) == 0 &&
         !Lists(model, "mlp_only_layers", layer);
}

void ChooseLayer(ModelJson& model, int64_t layer, RouterConfig& config) {
  const int64_t listed = std::ssize(model.List("layers_block_type"));
  const int64_t layers = listed > 0 ? listed : model.Integer({"num_hidden_layers"});
  if (layer < 0 || layer >= layers) {
    model.Refuse(Invalid("layer must be between 0 and %d, got %d", layers - 1, layer));
  } else if (!IsMoeLayer(model, layer)) {
    model.Refuse(Invalid("layer must be a MoE layer, got %d, which has no router", layer));
  } else if (config.scoring_func == kSqrtSoftplus) {
    const std::string kind = KindOf(model, layer);
    config.hash_routing =
        kind.empty() ? layer < model.Integer({"num_hash_layers"}) : kind == "hash_moe";
  }
}

}  // namespace

RouterConfig ReadRouter(ModelJson& model, std::optional<int64_t> layer) {
  const std::string type = model.Text({"model_type"});
  const auto family = Families().find(type);
  if (std::ranges::none_of(model.FieldNames(), [](const std::string& name) {
        return absl::StrContains(name, "expert");
      })) {
    model.Refuse(
        Invalid("model_type %s is a dense model here: no field names any experts", Quoted(type)));
  } else if (family == Families().end()) {
    model.Refuse(Invalid(
        "model_type must be one whose router is known (%s), got %s; build a RouterConfig from its "
        "fields instead",
        absl::StrJoin(Families(), ", ", [](std::string* out, auto& entry) { *out += entry.first; }),
        Quoted(type)));
  }
  if (!model.status().ok()) return {};
  RouterConfig config = family->second(model);
  if (layer) ChooseLayer(model, *layer, config);
  return config;
}

}  // namespace moeroute::kernels
