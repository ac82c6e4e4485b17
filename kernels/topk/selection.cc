#include "kernels/topk/selection.h"

#include <algorithm>

#include "kernels/size_limits.h"

namespace moeroute::kernels {
namespace {

// A group of one scores its key.
bool UsesTop2Sum(const Selection& selection) {
  const GroupScore score = selection.config.group_score;
  if (selection.config.num_expert_group == selection.config.num_experts) return false;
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
         check.That(!config.hash_routing, "hash_routing must be false with groups, got true") &&
         check.That(config.rule == Rule::kTopk,
                    "rule must be topk or each_group with groups, got %s", NameOf(config.rule));
}

bool CheckFlat(const RouterConfig& config, Checker& check) {
  const int64_t groups = config.num_expert_group;
  return check.Range("num_expert_group", groups, 1, kMaxGroups) &&
         check.Divides("num_expert_group", groups, config.num_experts) &&
         check.Range("topk_group", config.topk_group, groups, groups, "num_expert_group") &&
         check.That(config.topk % groups == 0,
                    "topk must be a multiple of num_expert_group (%d) with each_group, got %d",
                    groups, config.topk) &&
         check.Range("topk", config.topk, 1, config.num_experts, "the expert count") &&
         (config.hash_routing
              ? check.OneOf("scoring_func", config.scoring_func, {ScoringFunc::kSqrtSoftplus})
              : check.OneOf(
                    "scoring_func", config.scoring_func,
                    {ScoringFunc::kSigmoid, ScoringFunc::kSoftmax, ScoringFunc::kSqrtSoftplus}));
}

bool CheckSmall(std::string_view name, double value, Checker& check) {
  return check.That(value >= 0 && value <= 1, "%s must be between 0 and 1, got %g", name, value);
}

bool CheckRule(const RouterConfig& config, Checker& check) {
  using enum Rule;
  check.OneOf("rule", config.rule, {kTopk, kBiasedLogits, kEachGroup, kSparseMixer});
  check.That(config.rule == kTopk || !config.hash_routing,
             "rule must be topk with hash_routing, got %s", NameOf(config.rule));
  if (config.rule != kSparseMixer)
    return check.That(config.jitter == 0, "jitter must be 0 without sparse_mixer, got %g",
                      config.jitter);
  return CheckSmall("jitter", config.jitter, check) &&
         check.Range("topk", config.topk, 1, 2, "the limit of sparse_mixer") &&
         check.OneOf("scoring_func", config.scoring_func, {ScoringFunc::kSoftmax});
}

bool CheckSharedLogits(const RouterConfig& config, Checker& check) {
  const bool fits = config.scoring_func == ScoringFunc::kSigmoid && config.renormalize &&
                    config.renormalize_epsilon == 0 && config.renormalize_floor == 0 &&
                    config.num_expert_group == 1;
  return check.Range("num_shared_logits", config.num_shared_logits, 0,
                     kMaxExperts - config.num_experts) &&
         check.That(fits || config.num_shared_logits == 0,
                    "num_shared_logits must be 0 unless sigmoid scores are renormalised, with no "
                    "epsilon, floor or groups, got %d",
                    config.num_shared_logits);
}

}  // namespace

bool CheckRouterConfig(const RouterConfig& config, bool grouped, std::string_view prefix,
                       Checker& check) {
  Checker own(Checker::Tables::kTrust);
  const bool valid = own.Range("num_experts", config.num_experts, 1, kMaxExperts) &&
                     (grouped ? CheckGroups(config, own) : CheckFlat(config, own)) &&
                     own.OneOf("group_score", config.group_score,
                               {GroupScore::kTop2Sum, GroupScore::kMax, GroupScore::kAuto}) &&
                     own.FiniteFloat("routed_scaling_factor", config.routed_scaling_factor) &&
                     CheckSmall("renormalize_epsilon", config.renormalize_epsilon, own) &&
                     CheckSmall("renormalize_floor", config.renormalize_floor, own) &&
                     own.FiniteFloat("logit_scale", config.logit_scale) &&
                     own.FiniteFloat("logit_softcap", config.logit_softcap) &&
                     own.That(config.logit_softcap >= 0,
                              "logit_softcap must not be negative, got %g", config.logit_softcap) &&
                     CheckRule(config, own) && CheckSharedLogits(config, own);
  return check.That(valid, "%s%s", prefix, own.status().message());
}

bool CheckBias(const Selection& selection, DTypes dtypes, Checker& check) {
  const RouterConfig& config = selection.config;
  if (config.select_on_logits) return check.Absent("bias", selection.bias, "with select_on_logits");
  if (config.hash_routing) return check.Absent("bias", selection.bias, "with hash routing");
  if (config.rule == Rule::kSparseMixer)
    return check.Absent("bias", selection.bias, "with sparse_mixer");
  return check.OptionalByExpert("bias", selection.bias, dtypes, config.num_experts);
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
  if (selection.grouped) {
    args.groups = Narrow(config.num_expert_group);
    args.groups_kept = Narrow(config.topk_group);
  } else {
    args.runs = Narrow(config.num_expert_group);
  }
  args.grouped = selection.grouped;
  args.top2_sum = UsesTop2Sum(selection);
  args.sparse_mixer = config.rule == Rule::kSparseMixer;
  args.mixer_band = static_cast<float>(2 * config.jitter);
  args.on_logits =
      config.select_on_logits || config.rule == Rule::kBiasedLogits || args.sparse_mixer;
  args.shared_logits = Narrow(config.num_shared_logits);
  args.logit_scale = static_cast<float>(config.logit_scale);
  args.logit_softcap = static_cast<float>(config.logit_softcap);
  args.renormalize = config.renormalize;
  args.empty_sum =
      std::max(static_cast<float>(config.renormalize_epsilon), selection.grouped ? 1e-20F : 0.0F);
  if (config.renormalize_floor > 0) args.least_sum = static_cast<float>(config.renormalize_floor);
}

void LowerHashTable(const Tensor& input_ids, const Tensor& tid2eid, SelectArgs& args) {
  args.mode = SelectMode::kHashed;
  args.token_ids = IntegersOf(input_ids);
  args.table = IntegersOf(tid2eid);
  args.table_rows = Narrow(tid2eid.rows());
}

}  // namespace moeroute::kernels
