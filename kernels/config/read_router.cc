#include "kernels/config/read_router.h"

#include <absl/strings/escaping.h>
#include <absl/strings/match.h>
#include <absl/strings/str_split.h>
#include <absl/strings/strip.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "kernels/config/model_families.h"
#include "kernels/names.h"
#include "kernels/size_limits.h"
#include "kernels/status.h"

namespace moeroute::kernels {
namespace {

// How files spell each field. One that has two means the earlier.
constexpr std::array kExperts = {"n_routed_experts", "moe_num_experts", "num_experts",
                                 "num_local_experts", "n_experts"};
constexpr std::array kOwnTopk = {"moe_topk", "moe_top_k", "moe_k", "top_k_experts"};
constexpr std::array kTopk = {"num_experts_per_tok", "num_experts_per_token", "n_experts_per_tok"};
constexpr std::array kScoring = {
    "scoring_func",      "moe_router_activation_func", "score_function",     "score_func",
    "router_score_func", "moe_router_activation",      "expert_selection_fn"};
constexpr std::array kRenormalize = {"norm_topk_prob", "moe_renormalize", "norm_expert_weight",
                                     "route_norm"};
constexpr std::array kScale = {"route_scale",           "moe_routed_scaling_factor",
                               "router_scaling_factor", "moe_router_scaling_factor",
                               "routed_scaling_factor", "routed_scale"};
constexpr std::array kGroups = {"n_group", "num_expert_group", "num_expert_groups"};
constexpr std::array kKeptGroups = {"topk_group", "num_expert_groups_per_tok"};
constexpr std::array kLayers = {"num_hidden_layers", "n_layers", "num_layers", "n_layer"};
constexpr std::array kPredictionLayers = {"num_nextn_predict_layers", "num_mtp_layers",
                                          "mtp_num_hidden_layers", "num_mtp_modules"};
constexpr std::array kDenseLayers = {"num_dense_layers", "num_dense_blocks",
                                     "dense_mlp_idx",    "moe_layer_start_index",
                                     "start_layer",      "first_k_dense_replace"};
constexpr std::array kMoeLayers = {"moe_layers", "moe_layers_enum", "moe_layer_list"};
constexpr std::array kPeriod = {"decoder_sparse_step", "interleave_moe_layer_step",
                                "moe_layer_interval", "expert_layer_period", "moe_every_n_layers"};
constexpr std::array kExpertInputs = {"moe_latent_size", "routed_expert_hidden_size", "hidden_size",
                                      "d_model", "dim"};
constexpr std::array kExpertWidth = {"moe_intermediate_size", "expert_hidden_dim",
                                     "expert_ffn_hidden_size", "intermediate_size",
                                     "ffn_hidden_size"};

std::string Quoted(std::string_view text) {
  return absl::StrCat("\"", absl::CHexEscape(text.substr(0, 60)), "\"");
}

const Family* FamilyOfType(std::string_view type) {
  const auto families = Families();
  const auto found = std::ranges::find_if(families, [&](const Family& family) {
    const std::vector<std::string_view> types = absl::StrSplit(family.types, ' ');
    return std::ranges::count(types, absl::StripSuffix(type, "_text")) > 0;
  });
  return found != families.end() ? &*found : nullptr;
}

// Null after refusing the file.
const Family* FindFamily(ModelJson& model) {
  const std::vector<std::string>& types = model.types();
  const bool names_experts = std::ranges::any_of(model.FieldNames(), [](const std::string& name) {
    return absl::StrContains(name, "expert");
  });
  for (const std::string& type : types) {
    if (const Family* family = FamilyOfType(type)) return family;
    if (names_experts) continue;
    model.Refuse(
        Invalid("model_type %s is a dense model here: no field names any experts", Quoted(type)));
    return nullptr;
  }
  if (types.empty() && model.Has({"moe"})) return FamilyOfType("mistral_params");
  for (const std::string& name : model.List({"architectures"})) {
    for (const Family& family : Families()) {
      if (!family.architecture.empty() && name.starts_with(family.architecture)) return &family;
    }
  }
  model.Refuse(Invalid(
      "model_type must be one whose router is known (docs/models.md lists them), got %s; describe "
      "it by hand, as in RouterConfig(num_experts=64, topk=8, scoring_func=\"softmax\", "
      "renormalize=True)",
      types.empty() ? "none" : Quoted(types.front())));
  return nullptr;
}

// Reads a family's router off a file.
class Reader {
 public:
  Reader(ModelJson& model, const Family& family, std::optional<int64_t> layer)
      : model_(model), family_(family), layer_(layer) {
    model.ReadListsAt(family.kind == Kind::kFlooredSum ? 0 : layer);
  }

  RouterConfig Read() {
    if (family_.kind == Kind::kCapacity) {
      model_.Refuse(Invalid(
          "model_type must be of a router without capacity limits, got %s, whose experts drop "
          "tokens by what else is in the batch",
          Type()));
    }
    if (family_.switch_field != nullptr && !model_.Flag({family_.switch_field}, false))
      RefuseDense(family_.switch_field, "true");
    if (family_.experts == 0 && !model_.Has(kExperts)) RefuseDense(kExperts[2], "given");
    config_.num_experts = model_.Integer({family_.experts_field},
                                         model_.Integer(kExperts, UnlessZero(family_.experts)));
    if (config_.num_experts == 0) RefuseDense(model_.Spelling(kExperts), "above 0");
    config_.topk = model_.Has(kOwnTopk) ? model_.Integer(kOwnTopk)
                                        : model_.Integer(kTopk, UnlessZero(family_.topk));
    if (layer_ && *layer_ >= Layers()) {  // A draft may have sizes of its own.
      config_.num_experts = model_.Integer({"dspark_n_routed_experts"}, config_.num_experts);
      config_.topk = model_.Integer({"dspark_num_experts_per_tok"}, config_.topk);
    }
    config_.scoring_func = Scoring();
    config_.renormalize = Heed(family_.renormalize, kRenormalize, &ModelJson::Flag);
    config_.routed_scaling_factor = Heed(family_.scale, kScale, &ModelJson::Number);
    config_.renormalize_epsilon = family_.epsilon;
    config_.needs_expert_scale = family_.needs_expert_scale;
    ReadKind();
    if (layer_) CheckLayer(*layer_);
    return config_;
  }

  ModelShape Shape() {
    ModelShape shape = {.layers = Layers(),
                        .prediction_layers = model_.Integer(kPredictionLayers, 0)};
    if (shape.layers > kMaxLayers)
      RefuseValue(kLayers, absl::StrCat("at most ", kMaxLayers), absl::StrCat(shape.layers));
    for (int64_t layer = 0; layer < shape.layers && model_.status().ok(); ++layer) {
      if (Reader(model_, family_, layer).HasRouter(layer)) shape.moe_layers.push_back(layer);
    }
    model_.ReadListsAt(family_.kind == Kind::kFlooredSum ? 0 : shape.layers);
    shape.expert_inputs = model_.Integer(kExpertInputs, 0);
    shape.expert_width = model_.Integer(kExpertWidth, 0);
    shape.gated = model_.Text({"mlp_hidden_act"}, "") != "relu2";
    return shape;
  }

 private:
  static std::optional<int64_t> UnlessZero(int64_t value) {
    return value != 0 ? std::optional(value) : std::nullopt;
  }
  std::string Type() const {
    return Quoted(model_.types().empty() ? family_.types : model_.types().front());
  }
  void RefuseDense(std::string_view field, std::string_view rule) {
    model_.Refuse(
        Invalid("model_type %s is a dense model here: %s is not %s", Type(), field, rule));
  }
  void RefuseValue(ModelJson::Spellings names, std::string_view rule, std::string_view value) {
    model_.Refuse(
        Invalid("%s must be %s for this model_type, got %s", model_.Spelling(names), rule, value));
  }

  template <class T, class Getter>
  T Heed(Setting<T> setting, ModelJson::Spellings names, Getter get) {
    if (setting.heed == Setting<T>::kIgnored) return setting.value;
    const T value = (model_.*get)(names, setting.value);
    if (setting.heed == Setting<T>::kInsisted && value != setting.value) {
      RefuseValue(names, absl::StrFormat("%v", setting.value),
                  absl::StrFormat("%v, on whose meaning its implementations disagree", value));
    }
    return value;
  }

  void Expect(ModelJson::Spellings names, const std::string& value) {
    const std::string actual = model_.Text(names, value);
    if (actual != value) RefuseValue(names, Quoted(value), Quoted(actual));
  }

  ScoringFunc Scoring() {
    const auto [usual, heed] = family_.scoring;
    if (heed != Setting<ScoringFunc>::kObeyed) Expect(kScoring, NameOf(usual));
    const std::string name = model_.Text(kScoring, NameOf(usual));
    const Names names = NamesOf(usual);
    const auto found = std::ranges::find(names.subspan(1), name);
    if (found != names.end()) return static_cast<ScoringFunc>(found - names.begin());
    RefuseValue(kScoring, "sigmoid, softmax or sqrtsoftplus", Quoted(name));
    return usual;
  }

  void ReadGroups(GroupScore score) {
    const bool none = model_.HasNull(kGroups[0]);
    config_.num_expert_group = model_.Integer(kGroups, none ? 1 : family_.groups);
    if (config_.num_expert_group == 1) return;
    config_.topk_group = model_.Integer(kKeptGroups, family_.kept_groups);
    config_.group_score = score;
    config_.renormalize_epsilon = 0;  // Groups have it anyway.
  }

  void ReadKind() {
    using enum Kind;
    switch (family_.kind) {
      case kOnLogits:
        config_.select_on_logits = true;
        config_.renormalize |= config_.scoring_func == ScoringFunc::kSoftmax;  // Of the picks.
        break;
      case kBiasedLogits: config_.rule = Rule::kBiasedLogits; break;
      case kTop2Groups:
        Expect({"topk_method"}, "noaux_tc");
        // vLLM, which alone has those without an epsilon, goes by whether there is a bias.
        ReadGroups(family_.epsilon > 0 ? GroupScore::kTop2Sum : GroupScore::kAuto);
        break;
      case kMaxGroups:
        if (model_.Text({"topk_method"}, "greedy") == "greedy") break;
        Expect({"topk_method"}, "group_limited_greedy");
        ReadGroups(GroupScore::kMax);
        break;
      case kEachGroup:
        config_.rule = Rule::kEachGroup;
        config_.num_expert_group = config_.topk_group =
            std::max<int64_t>(model_.Integer({"router_n_groups"}, 1), 1);
        break;
      case kSparseMixer:
        config_.rule = Rule::kSparseMixer;
        config_.jitter = model_.Number({"router_jitter_noise"}, 0.01);
        break;
      case kSharedLogits:
        config_.num_shared_logits = model_.Integer({"n_shared_experts"}, 2);
        break;
      case kHashedAtFirst:
        config_.hash_routing =
            layer_ && (KindOf(*layer_).empty() ? *layer_ < model_.Integer({"num_hash_layers"}, 3)
                                               : KindOf(*layer_) == "hash_moe");
        break;
      case kFlooredSum: config_.renormalize_floor = model_.Number({"moe_norm_min"}, 1e-12); break;
      case kNormOfOrder: ReadNorm(); break;
      case kZeroExperts:
        if (!model_.HasNull("zero_expert_num"))
          config_.num_experts += model_.Integer({"zero_expert_num"}, 256);
        break;
      case kSkipExpert: ++config_.num_experts; break;
      case kBiasSpace:
        config_.renormalize = config_.topk > 1;
        if (model_.Text({"moe_router_bias_space"}, "score") != "logit") break;
        config_.rule = Rule::kBiasedLogits;
        config_.renormalize_epsilon = 1e-20;
        break;
      case kCappedLogits:
        config_.logit_softcap = std::max(model_.Number({"moe_router_logit_softcapping"}, 0), 0.0);
        break;
      case kScaledLogits:
        config_.logit_scale = model_.Number({"output_multiplier"}, std::sqrt(1.0 / 32));
        break;
      case kPlain:
      case kCapacity: break;
    }
  }

  void ReadNorm() {
    constexpr const char* kOrder = "moe_normalize_expert_weights";
    config_.renormalize = !model_.HasNull(kOrder);
    if (const double order = model_.Number({kOrder}, 1); order != 1)
      RefuseValue({kOrder}, "1 or null", absl::StrCat(order));
  }

  // What a list with an entry a layer says of this one; empty if the file has no such list.
  std::string KindOf(int64_t layer) {
    const std::vector<std::string> kinds = model_.List({family_.kinds_field});
    const std::string pattern = model_.Text({"hybrid_override_pattern"}, "");
    if (layer < 0) return "";
    if (layer < std::ssize(kinds)) return kinds[layer];
    if (layer < std::ssize(pattern)) return pattern[layer] == 'E' ? "moe" : "dense";
    return "";
  }

  bool Lists(ModelJson::Spellings names, int64_t layer) {
    return std::ranges::count(model_.List(names), absl::StrCat(layer)) > 0;
  }

  bool HasRouter(int64_t layer) {
    const std::string kind = KindOf(layer);
    if (!kind.empty()) return kind == "sparse" || kind == "moe" || kind == "hash_moe";
    if (model_.Has(kMoeLayers)) return Lists(kMoeLayers, layer);
    const int64_t frequency = model_.Integer({"moe_layer_freq", "route_every_n"}, 1);
    if (model_.HasList("moe_layer_freq")) return frequency != 0;
    const int64_t period = std::max<int64_t>(model_.Integer(kPeriod, family_.period), 1);
    const int64_t place =
        model_.Integer({"expert_layer_offset"},
                       family_.place_in_period < 0 ? period - 1 : family_.place_in_period);
    const int64_t last = model_.Integer({"moe_layer_end_index"}, -1);
    const bool mlp_only = model_.Has({"mlp_only_layers"}) ? Lists({"mlp_only_layers"}, layer)
                                                          : layer < family_.mlp_only_layers;
    return layer >= Heed(family_.dense_layers, kDenseLayers, &ModelJson::Integer) &&
           (last < 0 || layer <= last) && layer % std::max<int64_t>(frequency, 1) == 0 &&
           layer % period == place && !mlp_only;
  }

  int64_t Layers() {
    const int64_t listed = std::max(std::ssize(model_.List({family_.kinds_field})),
                                    std::ssize(model_.Text({"hybrid_override_pattern"}, "")));
    return model_.Integer(kLayers, UnlessZero(listed));
  }

  // Those for multi-token prediction follow the others.
  void CheckLayer(int64_t layer) {
    const int64_t layers = Layers() + model_.Integer(kPredictionLayers, 0);
    if (layer < 0 || layer >= layers) {
      model_.Refuse(Invalid("layer must be between 0 and %d, got %d", layers - 1, layer));
    } else if (!HasRouter(layer)) {
      model_.Refuse(Invalid("layer must be a MoE layer, got %d, which has no router", layer));
    }
  }

  ModelJson& model_;
  const Family& family_;
  std::optional<int64_t> layer_;
  RouterConfig config_;
};

}  // namespace

ModelShape ReadShape(ModelJson& model) {
  if (!model.status().ok()) return {};
  const Family* const family = FindFamily(model);
  return family != nullptr ? Reader(model, *family, std::nullopt).Shape() : ModelShape();
}

RouterConfig ReadRouter(ModelJson& model, std::optional<int64_t> layer) {
  if (!model.status().ok()) return {};
  const Family* const family = FindFamily(model);
  return family != nullptr ? Reader(model, *family, layer).Read() : RouterConfig();
}

}  // namespace moeroute::kernels
