// Reading a model's config.json. python/test_transformers.py checks the routers themselves.
#include <absl/strings/str_replace.h>

#include <fstream>

#include "kernels/config/router_config.h"
#include "tests/support/calls.h"
#include "tests/support/matchers.h"
#include "tests/support/process.h"

namespace moeroute::test {
namespace {

using enum ScoringFunc;

constexpr std::string_view kDeepseek = R"({
  "model_type": "deepseek_v3", "n_routed_experts": 256, "num_experts_per_tok": 8,
  "n_group": 8, "topk_group": 4, "routed_scaling_factor": 2.5, "norm_topk_prob": true,
  "first_k_dense_replace": 3, "num_hidden_layers": 61
})";
constexpr RouterConfig kDeepseekRouter = {256, 8, 8, 4, kSigmoid, GroupScore::kTop2Sum, true, 2.5};

std::string DeepseekWith(std::string_view from, std::string_view to) {
  return absl::StrReplaceAll(kDeepseek, {{from, to}});
}

TEST(Config, AFileReadsTheSameHoweverItWasSaved) {
  std::string utf16 = "\xFF\xFE";
  for (const char letter : kDeepseek) utf16 += {letter, '\0'};
  for (const std::string& text :
       {std::string(kDeepseek), utf16, absl::StrCat("\xEF\xBB\xBF", kDeepseek),
        DeepseekWith("\n", "\r\n"), DeepseekWith("61", "61, // layers"),
        DeepseekWith("256", "256.0"), DeepseekWith("61", R"(61, "limit": [0, Infinity])"),
        absl::StrCat(R"({"model_type": "wrapper", "text_config": )", kDeepseek, "}")}) {
    EXPECT_EQ(OrDie(RouterConfig::FromJson(text)), kDeepseekRouter) << text;
  }
}

TEST(Config, ReadsAFileOrItsFolder) {
  const TemporaryFolder folder;
  const std::string path = folder.path() + "/config.json";
  EXPECT_THAT(RouterConfig::FromFile(folder.path()),
              FailsWith(absl::StatusCode::kNotFound, path + ": cannot read"));
  std::ofstream(path) << kDeepseek;
  EXPECT_EQ(OrDie(RouterConfig::FromFile(path)), kDeepseekRouter);
  EXPECT_EQ(OrDie(RouterConfig::FromFile(folder.path())), kDeepseekRouter);
}

TEST(Config, RefusesRatherThanGuesses) {
  for (const auto& [text, message] : std::vector<std::pair<std::string, std::string>>{
           {R"({"model_type": "qwen3", "hidden_size": 8})",
            R"(model_type "qwen3" is a dense model)"},
           {DeepseekWith("deepseek_v3", "novel\\n"), R"(got "novel\n")"},
           {DeepseekWith("deepseek_v3", "novel"), "RouterConfig(num_experts="},
           {R"({"model_type": "dots1", "n_routed_experts": 8})",
            "num_experts_per_tok must be a whole number, but is missing"},
           {R"({"model_type": "switch_transformers"})", "without capacity limits"},
           {R"({"model_type": "doge", "is_moe": true})",
            "num_experts must be between 1 and the limit (4096), got 16384"},
           {R"({"model_type": "gemma4_text", "num_experts": 8})", "enable_moe_block is not true"},
           {R"({"model_type": "granitemoehybrid", "num_local_experts": 0})", "is a dense model"},
           {R"({"model_type": "deepseek_v4", "norm_topk_prob": false})",
            "norm_topk_prob must be true for this model_type, got false"},
           {R"({"model_type": "dbrx", "ffn_config": {"moe_normalize_expert_weights": 2}})",
            "moe_normalize_expert_weights must be 1 or null for this model_type, got 2"},
           {R"({"model_type": "hunyuan", "num_experts": 8, "moe_topk": [1, 2]})",
            "layer must be given, since moe_topk differs by layer"},
           {DeepseekWith("256", "\"256\""),
            R"(n_routed_experts must be a whole number, got "256")"},
           {DeepseekWith("256", "255"),
            "num_expert_group must be a positive divisor of the expert count (255), got 8"},
           {DeepseekWith("61", R"(61, "scoring_func": "softmax")"),
            R"(scoring_func must be "sigmoid" for this model_type)"},
           {DeepseekWith("}", ""), "not valid JSON at line 5"},
           {"", "not valid JSON at line 1"},
           {std::string(1 << 20, '['), "not valid JSON"},
           {"[]", "must hold a JSON object, got a list"}}) {
    EXPECT_THAT(RouterConfig::FromJson(text), IsInvalid(message));
  }
}

TEST(Config, ALayerMustHaveARouter) {
  EXPECT_EQ(OrDie(RouterConfig::FromJson(kDeepseek, 3)), kDeepseekRouter);
  EXPECT_THAT(RouterConfig::FromJson(kDeepseek, 2), IsInvalid("layer must be a MoE layer, got 2"));
  EXPECT_THAT(RouterConfig::FromJson(kDeepseek, 61),
              IsInvalid("layer must be between 0 and 60, got 61"));
  const std::string hybrid = DeepseekWith("61", R"(3, "hybrid_override_pattern": "ME*")");
  EXPECT_OK(RouterConfig::FromJson(hybrid, 1));
  EXPECT_THAT(RouterConfig::FromJson(hybrid, 2), IsInvalid("has no router"));
}

TEST(Config, ThePredictionLayerFollowsTheOthers) {
  const std::string text = DeepseekWith("61", R"(61, "num_nextn_predict_layers": 1)");
  EXPECT_EQ(OrDie(RouterConfig::FromJson(text, 61)), kDeepseekRouter);
  EXPECT_THAT(RouterConfig::FromJson(text, 62), IsInvalid("between 0 and 61, got 62"));
}

TEST(Config, MissingGroupsAreTheFamilysAndNullOnesAreOne) {
  EXPECT_EQ(OrDie(RouterConfig::FromJson(R"({"model_type": "deepseek_v3"})")), kDeepseekRouter);
  const RouterConfig flat = OrDie(
      RouterConfig::FromJson(DeepseekWith(R"(8, "topk_group": 4)", R"(null, "topk_group": null)")));
  EXPECT_EQ(flat, (RouterConfig{256, 8, 1, 1, kSigmoid, GroupScore::kAuto, true, 2.5, false, false,
                                1e-20}));
}

TEST(Config, TheLanguageModelMayLieDeep) {
  for (const char* name : {"llm_config", "language_config", "thinker_config"}) {
    EXPECT_EQ(
        OrDie(RouterConfig::FromJson(absl::StrCat(R"({"model_type": "outer", ")", name,
                                                  R"(": {"text_config": )", kDeepseek, "}}"))),
        kDeepseekRouter);
  }
}

// Those of transformers are compared with its own routers.
TEST(Config, TypesThatOnlyVllmHas) {
  const auto read = [](std::string_view fields, std::optional<int64_t> layer = std::nullopt) {
    return RouterConfig::FromJson(absl::StrCat("{", fields, "}"), layer);
  };
  EXPECT_EQ(OrDie(read(R"("model_type": "interns1_pro", "text_config": {"num_experts": 512,
                          "num_experts_per_tok": 8, "router_n_groups": 8})")),
            (RouterConfig{.num_experts = 512,
                          .topk = 8,
                          .num_expert_group = 8,
                          .topk_group = 8,
                          .renormalize = true,
                          .rule = Rule::kEachGroup}));
  EXPECT_EQ(OrDie(read(R"("n_layers": 61, "moe": {"num_experts": 128, "num_experts_per_tok": 4,
                          "routed_scale": 2, "first_k_dense_replace": 3})",
                       3)),
            (RouterConfig{
                .num_experts = 128, .topk = 4, .renormalize = true, .routed_scaling_factor = 2}));
  constexpr std::string_view kMoondream =
      R"("model_type": "moondream3", "config": {"text": {"n_layers": 24, "moe": {"n_experts": 32}}})";
  EXPECT_EQ(OrDie(read(kMoondream, 4)).num_experts, 32);
  EXPECT_THAT(read(kMoondream, 3), IsInvalid("has no router"));
  EXPECT_EQ(OrDie(read(R"("model_type": "nemotron4_text", "n_routed_experts": 8,
                          "num_experts_per_tok": 1, "moe_router_bias_space": "logit")")),
            (RouterConfig{.num_experts = 8,
                          .topk = 1,
                          .scoring_func = kSigmoid,
                          .renormalize_epsilon = 1e-20,
                          .rule = Rule::kBiasedLogits}));
  EXPECT_EQ(OrDie(read(R"("architectures": ["LongcatFlashNgramForCausalLM"],
                          "n_routed_experts": 256, "zero_expert_num": 128)"))
                .num_experts,
            384);
  EXPECT_EQ(OrDie(read(R"("model_type": "hunyuan", "num_hidden_layers": 2, "num_experts": [4, 8],
                          "moe_topk": [1, 2])",
                       1)),
            (RouterConfig{.num_experts = 8, .topk = 2, .renormalize = true}));
}

TEST(Config, OnlyTheFirstLayersOfDeepseekV4Hash) {
  constexpr std::string_view kText =
      R"({"model_type": "deepseek_v4", "n_routed_experts": 256, "num_experts_per_tok": 6,
      "routed_scaling_factor": 1.5, "num_hash_layers": 3, "num_hidden_layers": 43})";
  RouterConfig expected = {256, 6, 1, 1, kSqrtSoftplus, GroupScore::kAuto, true, 1.5};
  expected.renormalize_epsilon = 1e-20;
  EXPECT_EQ(OrDie(RouterConfig::FromJson(kText)), expected);
  EXPECT_EQ(OrDie(RouterConfig::FromJson(kText, 3)), expected);
  expected.hash_routing = true;
  EXPECT_EQ(OrDie(RouterConfig::FromJson(kText, 2)), expected);
}

}  // namespace
}  // namespace moeroute::test
