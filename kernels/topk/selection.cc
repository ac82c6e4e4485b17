#include "kernels/topk/selection.h"

#include <algorithm>

#include "kernels/size_limits.h"

namespace moeroute::kernels {
namespace {

bool UsesTop2Sum(const Selection& selection) {
  const GroupScore score = selection.config.group_score;
  return score == GroupScore::kAuto ? selection.bias.given() : score == GroupScore::kTop2Sum;
}

bool CheckGroups(const RouterConfig& config, Checker& check) {
  if (!check.Range("num_expert_group", config.num_expert_group, 1, kMaxGroups) ||
      !check.Divides("num_expert_group", config.num_expert_group, config.num_experts) ||
      !check.Range("topk_group", config.topk_group, 1, config.num_expert_group,
                   "num_expert_group")) {
    return false;
  }
  const int64_t kept = config.num_experts / config.num_expert_group * config.topk_group;
  return check.Range(
             "topk", config.topk, 1, std::min(kept, kMaxGroupedTopk),
             kept < kMaxGroupedTopk ? "the experts of the kept groups" : "the limit with groups") &&
         check.OneOf("scoring_func", config.scoring_func,
                     {ScoringFunc::kNone, ScoringFunc::kSigmoid, ScoringFunc::kSoftmax}) &&
         check.That(!config.select_on_logits,
                    "select_on_logits must be false with groups, got true") &&
         check.That(!config.hash_routing, "hash_routing must be false with groups, got true");
}

bool CheckFlat(const RouterConfig& config, Checker& check) {
  return check.Range("num_expert_group", config.num_expert_group, 1, kMaxGroups) &&
         check.Range("topk_group", config.topk_group, 1, 1, "num_expert_group") &&
         check.Range("topk", config.topk, 1, config.num_experts, "the expert count") &&
         (config.hash_routing
              ? check.OneOf("scoring_func", config.scoring_func, {ScoringFunc::kSqrtSoftplus})
              : check.OneOf(
                    "scoring_func", config.scoring_func,
                    {ScoringFunc::kSigmoid, ScoringFunc::kSoftmax, ScoringFunc::kSqrtSoftplus}));
}

}  // namespace

bool CheckRouterConfig(const RouterConfig& config, bool grouped, std::string_view prefix,
                       Checker& check) {
  Checker own(Checker::Tables::kTrust);
  const bool valid = own.Range("num_experts", config.num_experts, 1, kMaxExperts) &&
                     (grouped ? CheckGroups(config, own) : CheckFlat(config, own)) &&
                     own.OneOf("group_score", config.group_score,
                               {GroupScore::kTop2Sum, GroupScore::kMax, GroupScore::kAuto}) &&
                     own.FiniteFloat("routed_scaling_factor", config.routed_scaling_factor);
  return check.That(valid, "%s%s", prefix, own.status().message());
}

bool CheckBias(const Selection& selection, DTypes dtypes, Checker& check) {
  const RouterConfig& config = selection.config;
  if (config.select_on_logits) return check.Absent("bias", selection.bias, "with select_on_logits");
  if (config.hash_routing) return check.Absent("bias", selection.bias, "with hash routing");
  return check.OptionalVector("bias", selection.bias, dtypes, config.num_experts,
                              "one an expert") &&
         check.That(!selection.grouped || !UsesTop2Sum(selection) ||
                        config.num_expert_group < config.num_experts,
                    "num_expert_group must leave at least 2 of the %d experts in a group for "
                    "group_score top2_sum, got %d",
                    config.num_experts, config.num_expert_group);
}

bool CheckHashTable(const Selection& selection, const Tensor& input_ids, const Tensor& tid2eid,
                    Checker& check) {
  const RouterConfig& config = selection.config;
  if (!check.Matrix("tid2eid", tid2eid, kIdTypes, "[vocabulary, topk]") ||
      !check.That(tid2eid.columns() == config.topk, "tid2eid must have topk (%d) columns, got %d",
                  config.topk, tid2eid.columns()) ||
      !check.That(input_ids.given(), "input_ids must be given for hash routing, got nothing") ||
      !check.OptionalVector("input_ids", input_ids, kIdTypes, selection.logits.rows(),
                            "one a token")) {
    return false;
  }
  const Integers entries = IntegersOf(tid2eid);
  const int64_t count = check.Reads(tid2eid, /*large=*/true) ? tid2eid.size() : 0;
  for (int64_t i = 0; i < count && check.ok(); ++i) {
    const int64_t entry = entries[i];
    check.That(entry >= 0 && entry < config.num_experts,
               "tid2eid[%d][%d] must be an expert id below %d, got %d", i / config.topk,
               i % config.topk, config.num_experts, entry);
  }
  return check.ok();
}

void DeclareRoutes(int64_t tokens, int64_t columns, DType ids_dtype, Checker& check) {
  if (!check.Routes(tokens, columns) || !check.OneOf("ids_dtype", ids_dtype, kIdTypes)) return;
  check.Output("out.weights", Tensor::Matrix(DType::kFloat32, tokens, columns));
  check.Output("out.ids", Tensor::Matrix(ids_dtype, tokens, columns));
}

void LowerSelection(const Selection& selection, SelectArgs& args) {
  const RouterConfig& config = selection.config;
  args.experts = Narrow(config.num_experts);
  args.topk = Narrow(config.topk);
  args.logits = FloatsOf(selection.logits);
  args.logits_stride = selection.logits.stride();
  args.bias = FloatsOf(selection.bias);
  args.scoring = config.scoring_func;
  if (selection.precision == Precision::kInput) args.rounding = selection.logits.dtype;
  args.scale = static_cast<float>(config.routed_scaling_factor);
  args.groups = Narrow(config.num_expert_group);
  args.groups_kept = Narrow(config.topk_group);
  args.grouped = selection.grouped;
  args.top2_sum = UsesTop2Sum(selection);
  args.on_logits = config.select_on_logits;
  args.renormalize = config.renormalize;
}

void LowerHashTable(const Tensor& input_ids, const Tensor& tid2eid, SelectArgs& args) {
  args.source = Source::kHashed;
  args.token_ids = IntegersOf(input_ids);
  args.table = IntegersOf(tid2eid);
  args.table_rows = Narrow(tid2eid.rows());
}

}  // namespace moeroute::kernels
