// From the sources of transformers 5.27 and, for the types that it lacks, of vLLM 0.36.
#include "kernels/config/model_families.h"

#include <absl/strings/str_cat.h>
#include <absl/strings/str_replace.h>

#include <array>

#include "kernels/names.h"

namespace moeroute::kernels {
namespace {

using enum Kind;

template <class T>
constexpr Setting<T> Always(T value) {
  return {value, Setting<T>::kIgnored};
}
template <class T>
constexpr Setting<T> Only(T value) {
  return {value, Setting<T>::kInsisted};
}

constexpr auto kSoftmax = Only(ScoringFunc::kSoftmax);
constexpr auto kSigmoid = Only(ScoringFunc::kSigmoid);
constexpr auto kUnscaled = Always(1.0);
constexpr Setting<int64_t> First(int64_t layers) { return Always(layers); }

// A row: types, kind, scoring, experts, topk, renormalize, scale, dense layers, epsilon, groups and
// kept groups. A value in braces is a default.
// clang-format off
constexpr std::array kFamilies = std::to_array<Family>({
    {"mixtral minimax minimax_m1", kPlain, kSoftmax, 8, 2, Always(true)},
    {"qwen2_moe", kPlain, kSoftmax, 60, 4, {false}},
    {"qwen3_moe qwen3_omni_moe_talker", kPlain, kSoftmax, 128, 8, {false}},
    {"qwen3_omni_moe", kPlain, kSoftmax, 128, 8, {true}},
    {"qwen3_next qwen4_exp qwen4_moe", kPlain, kSoftmax, 512, 10, {true}},
    {"qwen3_vl_moe", kPlain, kSoftmax, 60, 4, Only(true)},
    {"qwen3_5_moe", kPlain, kSoftmax, 256, 8, Only(true)},
    {"intern_s2_preview interns2_mobius", kPlain, kSoftmax, 0, 0, {true}},
    {"olmoe", kPlain, kSoftmax, 64, 8, {false}},
    {"flex_olmo", kPlain, kSoftmax, 7, 5, {false}},
    {"lara_mini", kPlain, kSoftmax, 128, 4, {true}},
    {"mellum", kPlain, kSoftmax, 64, 8, {true}, kUnscaled, First(0)},
    {"hunyuan_v1_moe hunyuan", kPlain, kSoftmax, 1, 1, Always(true)},
    {"minicpm", kPlain, kSoftmax, 0, 0, Always(true)},
    {"step3", kPlain, kSoftmax, 48, 3, {false}, kUnscaled, First(1)},
    {.types = "jamba", .kind = kPlain, .scoring = kSoftmax, .experts = 16, .topk = 2, .renormalize = Always(false), .period = 2, .place_in_period = 1},
    {.types = "nomic_bert", .kind = kPlain, .scoring = kSoftmax, .experts = 0, .topk = 0, .renormalize = Always(false), .place_in_period = 1},
    {"dbrx", kNormOfOrder, kSoftmax, 4, 1, Always(true)},
    {.types = "gemma4", .kind = kPlain, .scoring = kSoftmax, .experts = 0, .topk = 0, .renormalize = Always(true), .switch_field = "enable_moe_block", .needs_expert_scale = true, .note = "It needs `per_expert_scale` as `expert_scale`."},
    {.types = "diffusion_gemma", .kind = kPlain, .scoring = kSoftmax, .experts = 0, .topk = 0, .renormalize = Always(true), .needs_expert_scale = true, .note = "As `gemma4`."},
    {"interns1_pro", kEachGroup, kSoftmax, 0, 0, {true}},
    {"phimoe", kSparseMixer, kSoftmax, 16, 2, Always(false)},

    {"deepseek_v2 deepseek_ocr2", kMaxGroups, kSoftmax, 64, 0, Only(false), {1}},
    {"unlimited_ocr", kMaxGroups, kSoftmax, 64, 6, Only(false), {1}, {1}},
    {"deepseek", kMaxGroups, kSoftmax, 0, 0, {false}, {1}},
    {.types = "mistral_params", .kind = kTop2Groups, .scoring = kSoftmax, .experts = 0, .topk = 0, .renormalize = Always(true), .scale = {1}, .note = "Mistral's `params.json`, which has no type."},
    {"mistral4", kTop2Groups, kSoftmax, 128, 4, {true}, {1}, {0}, 1e-20},
    {.types = "mistral_large4 mistral_large_4", .kind = kTop2Groups, .scoring = kSoftmax, .experts = 128, .topk = 4, .renormalize = Only(true), .scale = {1}, .dense_layers = {1}, .epsilon = 1e-20, .experts_field = "num_experts"},

    {"ernie4_5_moe", kFlooredSum, kSoftmax, 64, 6, Always(true), kUnscaled, {1}},
    {.types = "ernie4_5_vl_moe ernie4_5_moe_vl", .kind = kFlooredSum, .scoring = kSoftmax, .experts = 64, .topk = 6, .renormalize = Always(true), .dense_layers = {1}, .note = "The text's router."},
    {.types = "longcat_flash", .kind = kZeroExperts, .scoring = kSoftmax, .experts = 512, .topk = 12, .renormalize = Always(false), .scale = {6}, .architecture = "LongcatFlash", .note = "The last `zero_expert_num` experts return their input."},
    {.types = "zaya", .kind = kSkipExpert, .scoring = kSoftmax, .experts = 16, .topk = 1, .renormalize = Always(false), .note = "A route to the last expert is to be skipped."},

    {"gpt_oss openai_privacy_filter", kOnLogits, kSoftmax, 128, 4, Always(true)},
    {"granitemoe granitemoeshared granitemoe_swa granitemoehybrid jetmoe aria", kOnLogits, kSoftmax, 8, 2, Always(true)},
    {"moondream3", kOnLogits, kSoftmax, 64, 8, Always(true), kUnscaled, {4}},
    {"cohere2_moe", kOnLogits, {ScoringFunc::kSoftmax}, 8, 2, {true}},
    {"llama4", kOnLogits, kSigmoid, 16, 1, Always(false)},
    {.types = "doge", .kind = kOnLogits, .scoring = kSoftmax, .experts = 16384, .topk = 64, .renormalize = Always(true), .switch_field = "is_moe", .note = "A logit is the sum of its two keys'. Usually over the limit of experts."},

    {"deepseek_v3", kTop2Groups, kSigmoid, 256, 8, {true}, {2.5}, {3}, 1e-20, 8, 4},
    {.types = "deepseek_v32", .kind = kTop2Groups, .scoring = kSigmoid, .experts = 256, .topk = 8, .renormalize = {true}, .scale = {2.5}, .dense_layers = {3}, .epsilon = 1e-20, .groups = 8, .kept_groups = 4, .experts_field = "num_experts"},
    {"kimi_k2", kTop2Groups, kSigmoid, 0, 0, {true}, {1}, {0}, 1e-20},
    {"kimi_linear", kTop2Groups, kSigmoid, 256, 8, {true}, {2.446}, {1}, 1e-20},
    {"glm4_moe glm4v_moe", kTop2Groups, kSigmoid, 128, 8, {true}, {1}, {1}, 1e-20},
    {"glm4_moe_lite", kTop2Groups, kSigmoid, 64, 4, {true}, {1.8}, First(1), 1e-20},
    {.types = "glm_moe_dsa", .kind = kTop2Groups, .scoring = kSigmoid, .experts = 256, .topk = 8, .renormalize = {true}, .scale = {2.5}, .dense_layers = {3}, .epsilon = 1e-20, .experts_field = "num_experts"},
    {"glm5_next", kTop2Groups, kSigmoid, 288, 8, {true}, {2.5}, First(3), 1e-20},
    {.types = "nemotron_h", .kind = kTop2Groups, .scoring = kSigmoid, .experts = 8, .topk = 2, .renormalize = {true}, .scale = {1}, .epsilon = 1e-20, .kinds_field = "layers_block_type"},
    {"axk1", kTop2Groups, kSigmoid, 192, 8, {true}, {2.5}, {1}, 1e-20, 8, 4},
    {.types = "axk2", .kind = kTop2Groups, .scoring = kSigmoid, .experts = 128, .topk = 8, .renormalize = {true}, .scale = {2.5}, .dense_layers = {1}, .epsilon = 1e-20, .note = "Dropped groups stay dropped even if the keys are negative."},
    {"bailing_hybrid", kTop2Groups, kSigmoid, 512, 8, {true}, {2.5}, {2}, 1e-20, 8, 4},
    {"bailing_moe", kTop2Groups, {ScoringFunc::kSoftmax}, 0, 0, {true}, {1}},
    {"beam", kTop2Groups, kSigmoid, 256, 8, {true}, {2.5}, First(3), 1e-20, 8, 4},
    {"dots1", kTop2Groups, kSigmoid, 0, 0, {false}, {1}, {0}, 1e-20},
    {"dots3_note", kTop2Groups, kSigmoid, 256, 8, {true}, {1}, {1}, 1e-20},
    {"exaone_moe", kTop2Groups, kSigmoid, 64, 8, {true}, {2.5}, {1}, 1e-20},
    {"hy_v4 hy_v4_vl hy_v4_flash", kTop2Groups, kSigmoid, 256, 8, {true}, {2.827}, First(1), 1e-20},
    {"mimo_v2_flash mimo_v2", kTop2Groups, kSigmoid, 256, 8, {true}, {1}, First(1), 1e-20},
    {"minicpm5_moe", kTop2Groups, kSigmoid, 160, 16, {true}, {3.66}, {1}, 1e-20},
    {"param2moe", kTop2Groups, kSigmoid, 64, 6, {true}, {2.5}, {1}, 1e-20},
    {"sarvam_moe", kTop2Groups, kSigmoid, 128, 6, {true}, {2.5}, {1}, 1e-20},
    {"sarvam_mla", kTop2Groups, kSigmoid, 128, 8, {true}, {2.5}, {1}, 1e-20},
    {"solar_open", kTop2Groups, kSigmoid, 128, 8, {true}, {1}, First(0), 1e-20},

    {.types = "flint", .kind = kPlain, .scoring = kSigmoid, .experts = 256, .topk = 6, .renormalize = {true}, .mlp_only_layers = 2},
    {"minimax_m2", kPlain, kSigmoid, 256, 8, Always(true)},
    {"minimax_m3_vl", kPlain, kSigmoid, 128, 4, Always(true), {2}},
    {"afmoe", kPlain, kSigmoid, 64, 6, Only(true), {1}, {1}, 1e-20},
    {"ergo", kPlain, kSigmoid, 256, 8, Always(true), {2.8284271247461903}, {1}, 1e-20},
    {"hy_v3", kPlain, kSigmoid, 192, 8, Only(true), {2.826}, First(1), 1e-20},
    {"inkling2", kPlain, {ScoringFunc::kSigmoid}, 384, 8, Always(true), {8}, First(0), 1e-20},
    {"inkling2_loop", kPlain, {ScoringFunc::kSigmoid}, 128, 8, Always(true), {8}, First(0), 1e-20},
    {.types = "laguna", .kind = kCappedLogits, .scoring = kSigmoid, .experts = 256, .topk = 8, .renormalize = Always(true), .scale = {1}, .dense_layers = First(1), .note = "`moe_router_logit_softcapping` is its `logit_softcap`."},
    {"lfm2_moe", kPlain, kSigmoid, 32, 4, {true}, {1}, {2}, 1e-6},
    {.types = "muse_spark", .kind = kScaledLogits, .scoring = kSigmoid, .experts = 256, .topk = 8, .renormalize = Always(true), .scale = {1}, .dense_layers = First(0), .epsilon = 1e-15, .note = "`output_multiplier` is its `logit_scale`."},
    {"step3p5 step3p7", kPlain, kSigmoid, 288, 8, Only(true), {1}, First(3)},
    {"step5", kPlain, {ScoringFunc::kSigmoid}, 16, 4, {true}, {1}, First(1)},
    {"alice_ai", kPlain, kSigmoid, 0, 0, {true}},
    {"k2_horizon", kPlain, {ScoringFunc::kSigmoid}, 0, 0, {true}, {1}},
    {.types = "pangu_ultra_moe", .kind = kPlain, .scoring = kSigmoid, .experts = 0, .topk = 0, .renormalize = {true}, .scale = {1}, .architecture = "PanguProMoEV2", .note = "Also Pangu Pro MoE V2, by its `architectures`."},
    {"nemotron4", kBiasSpace, kSigmoid, 0, 0, Always(true), {1}},
    {"kolibri1", kBiasedLogits, kSigmoid, 384, 6, {false}},
    {.types = "kolibri1_1", .kind = kBiasedLogits, .scoring = kSigmoid, .experts = 384, .topk = 6, .renormalize = {false}, .mlp_only_layers = 2},
    {.types = "inkling inkling_mm_model", .kind = kSharedLogits, .scoring = kSigmoid, .experts = 256, .topk = 6, .renormalize = Always(true), .scale = {8}, .needs_expert_scale = true, .note = "It needs `global_scale` as every `expert_scale`."},

    {"deepseek_v4 deepseek_ref", kHashedAtFirst, Only(ScoringFunc::kSqrtSoftplus), 256, 6, Only(true), {1.5}, {0}, 1e-20},
    {.types = "deepseek_v41", .kind = kPlain, .scoring = Only(ScoringFunc::kSqrtSoftplus), .experts = 256, .topk = 6, .renormalize = {true}, .scale = {1.5}, .epsilon = 1e-20, .note = "Image tokens have another bias."},

    {.types = "switch_transformers nllb-moe", .kind = kCapacity, .scoring = kSoftmax, .experts = 0, .topk = 0, .renormalize = {false}, .note = "Refused: its experts have a capacity."},
});
// clang-format on

std::string_view ChoiceOf(Kind kind) {
  switch (kind) {
    case kOnLogits: return ", by logit";
    case kBiasedLogits: return ", `biased_logits`";
    case kTop2Groups:
    case kMaxGroups: return ", perhaps in groups";
    case kEachGroup: return ", `each_group`";
    case kSparseMixer: return ", `sparse_mixer`";
    case kSharedLogits: return ", with shared logits";
    case kHashedAtFirst: return ", with hash layers";
    case kBiasSpace: return ", perhaps `biased_logits`";
    default: return "";
  }
}

}  // namespace

std::span<const Family> Families() { return kFamilies; }

std::string FamiliesInMarkdown() {
  std::string table = "| `model_type` | Router | Note |\n|---|---|---|\n";
  for (const Family& family : kFamilies) {
    absl::StrAppend(&table, "| `", absl::StrReplaceAll(family.types, {{" ", "`, `"}}), "` | ",
                    NameOf(family.scoring.value), ChoiceOf(family.kind), " | ", family.note,
                    family.note.empty() ? "|\n" : " |\n");
  }
  return table;
}

}  // namespace moeroute::kernels
