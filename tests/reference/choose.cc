#include "tests/reference/choose.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>

#include "tests/reference/values.h"

namespace moeroute::test {
namespace {

constexpr float kRelativeError = 5e-7F;

// An expert or a group.
struct Entry {
  int64_t id = 0;
  float key = 0;
  float error = 0;              // How far another implementation's key may be.
  std::array<float, 4> inputs;  // Equal inputs give equal keys in any implementation.
};

struct Score {
  float value = 0;
  float error = 0;
};

Score Inexact(float value) { return {value, value * kRelativeError + 1e-44F}; }

std::vector<Score> Softmax(const std::vector<float>& logits) {
  std::vector<Score> scores(logits.size());
  const float largest = *std::ranges::max_element(logits);
  if (std::ranges::any_of(logits, [](float x) { return std::isnan(x); }) || std::isinf(largest)) {
    return scores;
  }
  double sum = 0;
  for (const float x : logits) sum += std::exp(x - largest);
  for (size_t e = 0; e < logits.size(); ++e) {
    const float shifted = logits[e] - largest;
    if (shifted > -105) scores[e] = Inexact(static_cast<float>(std::exp(shifted) / sum));
  }
  return scores;
}

Score ScoreOf(const Rules& rules, float x) {
  if (rules.config.scoring_func == ScoringFunc::kNone) return {x};
  if (rules.config.scoring_func == ScoringFunc::kSigmoid) {
    if (std::isnan(x)) return {rules.grouped ? x : 0};
    const float score = 1 / (1 + std::exp(-x));
    return x > 20 || x < -90 ? Score{score} : Inexact(score);
  }
  const float score = std::sqrt(std::max(x, 0.0F) + std::log1p(std::exp(-std::abs(x))));
  return std::isfinite(score) && x > -105 ? Inexact(score) : Score{};
}

std::vector<float> Row(const RouterConfig& config, const Tensor& logits, int64_t row) {
  std::vector<float> values(logits.columns());
  for (int64_t e = 0; e < logits.columns(); ++e) values[e] = static_cast<float>(At(logits, row, e));
  const double cap = static_cast<float>(config.logit_softcap);
  for (float& x : values) {
    x *= static_cast<float>(config.logit_scale);
    if (cap > 0) x = static_cast<float>(cap * std::tanh(x / cap));
  }
  return values;
}

std::vector<Score> Scores(const Rules& rules, const std::vector<float>& logits) {
  if (rules.config.scoring_func == ScoringFunc::kSoftmax) return Softmax(logits);
  std::vector<Score> scores;
  scores.reserve(logits.size());
  for (const float x : logits) scores.push_back(ScoreOf(rules, x));
  return scores;
}

// A rounded sum as a key: NaN ranks as -inf, and an inexact term may move the rounding.
void SetKey(Entry& entry, float sum, float error) {
  entry.key = std::isnan(sum) ? -INFINITY : sum;
  entry.error = error > 0 && std::isfinite(sum) ? error + std::abs(sum) * 1.2e-7F : 0;
}

void SortBestFirst(std::span<Entry> entries) {
  std::ranges::stable_sort(entries, std::greater(), &Entry::key);
}

// Whether any of the first `count` sorted entries could swap with a later one.
bool CouldSwap(std::span<const Entry> sorted, size_t count) {
  for (size_t i = 0; i < count; ++i) {
    size_t next = i + 1;
    while (next < sorted.size() && sorted[next].inputs == sorted[i].inputs) ++next;
    if (next == sorted.size()) break;
    const float error = sorted[i].error + sorted[next].error;
    if (error > 0 && sorted[i].key - sorted[next].key <= error) return true;
  }
  return false;
}

// Leaves only the experts of the best groups. False, leaving all, if one of those scores -inf.
bool KeepBestGroups(const Rules& rules, bool has_bias, std::vector<Entry>& experts,
                    Choice& choice) {
  const RouterConfig& config = rules.config;
  const int64_t size = config.num_experts / config.num_expert_group;
  const bool top2 = size > 1 && (config.group_score == GroupScore::kAuto
                                     ? has_bias
                                     : config.group_score == GroupScore::kTop2Sum);
  std::vector<Entry> groups;
  for (int64_t g = 0; g < config.num_expert_group; ++g) {
    std::vector<Entry> members(experts.begin() + g * size, experts.begin() + (g + 1) * size);
    SortBestFirst(members);
    Entry& group = groups.emplace_back(members[0]);
    group.id = g;
    if (!top2) continue;
    SetKey(group, Rounded(rules.rounding, members[0].key + members[1].key),
           members[0].error + members[1].error);
    std::copy_n(members[1].inputs.begin(), 2, group.inputs.begin() + 2);
  }
  SortBestFirst(groups);
  choice.ambiguous |= CouldSwap(groups, config.topk_group);
  groups.resize(config.topk_group);
  if (groups.back().key == -INFINITY) return false;
  std::erase_if(experts, [&](const Entry& expert) {
    return std::ranges::count(groups, expert.id / size, &Entry::id) == 0;
  });
  return true;
}

float MixerShare(const Rules& rules, std::vector<float> x, int64_t id, int64_t first_pick) {
  const float own = x[id];
  if (!std::isfinite(own)) return 0;
  if (first_pick >= 0 && first_pick != id) x[first_pick] = NAN;
  double sum = 0;
  for (const float other : x) {
    const float gap = (own - other) / std::max(std::abs(other), own);
    if (std::isfinite(other) && !(gap > static_cast<float>(2 * rules.config.jitter)))
      sum += std::exp(double{other - own});
  }
  return static_cast<float>(1 / sum);
}

// Their sigmoids in proportion, by way of their logarithms.
std::vector<float> JointShares(const std::vector<float>& x, const std::vector<int64_t>& columns) {
  std::vector<double> logs;
  for (const int64_t column : columns) {
    const double logit = column < 0 || std::isnan(x[column]) ? -INFINITY : x[column];
    logs.push_back(std::min(logit, 0.0) - std::log1p(std::exp(-std::abs(logit))));
  }
  const double largest = *std::ranges::max_element(logs);
  std::vector<float> shares;
  shares.reserve(logs.size());
  for (const double log : logs)
    shares.push_back(std::isinf(largest) ? 0 : static_cast<float>(std::exp(log - largest)));
  return shares;
}

void Weigh(const Rules& rules, const std::vector<float>& x, const std::vector<Score>& scores,
           Choice& choice) {
  const RouterConfig& config = rules.config;
  std::vector<int64_t> columns = choice.ids;
  std::vector<float> raws;
  raws.reserve(columns.size());
  for (const int64_t id : columns) {
    raws.push_back(id < 0                              ? 0
                   : config.rule == Rule::kSparseMixer ? MixerShare(rules, x, id, columns[0])
                                                       : scores[id].value);
  }
  for (int64_t n = 0; n < config.num_shared_logits; ++n) columns.push_back(config.num_experts + n);
  if (config.num_shared_logits > 0) raws = JointShares(x, columns);
  const auto scale = static_cast<float>(config.routed_scaling_factor);
  float sum = std::max(static_cast<float>(config.renormalize_epsilon), rules.grouped ? 1e-20F : 0);
  for (const float raw : raws) sum += raw;
  if (config.renormalize_floor > 0)
    sum = std::max(sum, static_cast<float>(config.renormalize_floor));
  const bool divide = rules.config.renormalize && (rules.grouped || sum > 0);
  choice.ambiguous |= divide && std::abs(sum) < 1e-30F;  // Subnormal scores have few digits.
  const float factor = divide ? scale / sum : scale;
  for (size_t i = 0; i < raws.size(); ++i) {
    float& weight = choice.weights.emplace_back(0);
    if (columns[i] < 0) continue;
    weight = std::isfinite(factor) ? raws[i] * factor : raws[i] / sum * scale;
    if (rules.expert_scale.given())
      weight *= static_cast<float>(At(rules.expert_scale, columns[i]));
  }
}

}  // namespace

Choice ChooseRanked(const Rules& rules, const Tensor& logits, int64_t row, const Tensor& bias) {
  const RouterConfig& config = rules.config;
  const auto round = [&](float value) { return Rounded(rules.rounding, value); };
  const std::vector<float> x = Row(rules.config, logits, row);
  std::vector<Score> scores = Scores(rules, x);
  Choice choice;
  std::vector<Entry> experts;
  for (int64_t e = 0; e < config.num_experts; ++e) {
    Score& score = scores[e];
    if (rules.rounding != DType::kFloat32) {
      choice.ambiguous |= round(score.value - score.error) < round(score.value + score.error);
      score = {round(score.value)};
    }
    const float offset =
        bias.given() ? round(static_cast<float>(bias.rank == 2 ? At(bias, 0, e) : At(bias, e))) : 0;
    Entry& expert = experts.emplace_back(Entry{.id = e, .inputs = {x[e], offset}});
    SetKey(expert, round(score.value + offset), score.error);
    if (config.select_on_logits || config.rule == Rule::kBiasedLogits ||
        config.rule == Rule::kSparseMixer) {
      SetKey(expert, x[e] + offset, 0);
    }
  }

  bool enough = true;
  if (rules.grouped) {
    enough =
        KeepBestGroups(rules, bias.given(), experts, choice) ||
        (std::ranges::all_of(x, [](float logit) { return std::isfinite(logit); }) &&
         config.num_experts - std::ranges::count(experts, -INFINITY, &Entry::key) >= config.topk);
    std::erase_if(experts, [&](const Entry& expert) { return !std::isfinite(x[expert.id]); });
  }
  choice.ids.resize(config.topk);
  if (!enough || std::ssize(experts) < config.topk) {
    std::iota(choice.ids.begin(), choice.ids.end(), 0);
    choice.weights.assign(config.topk, 1.0F / static_cast<float>(config.topk));
    return choice;
  }
  const size_t runs = config.rule == Rule::kEachGroup ? config.num_expert_group : 1;
  const size_t each = config.topk / runs;
  for (size_t run = 0; run < runs; ++run) {
    const auto members =
        std::span(experts).subspan(run * experts.size() / runs, experts.size() / runs);
    SortBestFirst(members);
    choice.ambiguous |= CouldSwap(members, each);
    for (size_t i = 0; i < each; ++i) choice.ids[run * each + i] = members[i].id;
  }
  Weigh(rules, x, scores, choice);
  return choice;
}

Choice WeighGiven(const Rules& rules, const Tensor& logits, int64_t row, std::vector<int64_t> ids) {
  Choice choice = {std::move(ids)};
  const std::vector<float> x = Row(rules.config, logits, row);
  Weigh(rules, x, Scores(rules, x), choice);
  return choice;
}

}  // namespace moeroute::test
