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
           {DeepseekWith("\"n_group\": 8,", ""), "n_group must be a whole number, but is missing"},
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

TEST(Config, OnlyTheFirstLayersOfDeepseekV4Hash) {
  constexpr std::string_view kText =
      R"({"model_type": "deepseek_v4", "n_routed_experts": 256, "num_experts_per_tok": 6,
      "routed_scaling_factor": 1.5, "num_hash_layers": 3, "num_hidden_layers": 43})";
  RouterConfig expected = {256, 6, 1, 1, kSqrtSoftplus, GroupScore::kAuto, true, 1.5};
  EXPECT_EQ(OrDie(RouterConfig::FromJson(kText)), expected);
  EXPECT_EQ(OrDie(RouterConfig::FromJson(kText, 3)), expected);
  expected.hash_routing = true;
  EXPECT_EQ(OrDie(RouterConfig::FromJson(kText, 2)), expected);
}

}  // namespace
}  // namespace moeroute::test
