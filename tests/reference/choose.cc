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

std::vector<float> Row(const Tensor& logits, int64_t row) {
  std::vector<float> values(logits.columns());
  for (int64_t e = 0; e < logits.columns(); ++e) values[e] = static_cast<float>(At(logits, row, e));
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

// Leaves only the experts of the best groups. False if one of those scores -inf.
bool KeepBestGroups(const Rules& rules, bool has_bias, std::vector<Entry>& experts,
                    Choice& choice) {
  const RouterConfig& config = rules.config;
  const bool top2 = config.group_score == GroupScore::kAuto
                        ? has_bias
                        : config.group_score == GroupScore::kTop2Sum;
  const int64_t size = config.num_experts / config.num_expert_group;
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
  std::erase_if(experts, [&](const Entry& expert) {
    return std::ranges::count(groups, expert.id / size, &Entry::id) == 0;
  });
  return groups.back().key != -INFINITY;
}

void Weigh(const Rules& rules, const std::vector<Score>& scores, Choice& choice) {
  const auto scale = static_cast<float>(rules.config.routed_scaling_factor);
  float sum = rules.grouped ? 1e-20F : 0;
  for (const int64_t id : choice.ids) sum += id < 0 ? 0 : scores[id].value;
  const bool divide = rules.config.renormalize && (rules.grouped || sum > 0);
  choice.ambiguous |= divide && std::abs(sum) < 1e-30F;  // Subnormal scores have few digits.
  const float factor = divide ? scale / sum : scale;
  for (const int64_t id : choice.ids) {
    const float raw = id < 0 ? 0 : scores[id].value;
    choice.weights.push_back(std::isfinite(factor) ? raw * factor : raw / sum * scale);
  }
}

}  // namespace

Choice ChooseRanked(const Rules& rules, const Tensor& logits, int64_t row, const Tensor& bias) {
  const RouterConfig& config = rules.config;
  const auto round = [&](float value) { return Rounded(rules.rounding, value); };
  const std::vector<float> x = Row(logits, row);
  std::vector<Score> scores = Scores(rules, x);
  Choice choice;
  std::vector<Entry> experts;
  for (int64_t e = 0; e < config.num_experts; ++e) {
    Score& score = scores[e];
    if (rules.rounding != DType::kFloat32) {
      choice.ambiguous |= round(score.value - score.error) < round(score.value + score.error);
      score = {round(score.value)};
    }
    const float offset = bias.given() ? round(static_cast<float>(At(bias, e))) : 0;
    Entry& expert = experts.emplace_back(Entry{.id = e, .inputs = {x[e], offset}});
    SetKey(expert, round(score.value + offset), score.error);
    if (config.select_on_logits) SetKey(expert, x[e], 0);
  }

  bool enough = true;
  if (rules.grouped) {
    enough = KeepBestGroups(rules, bias.given(), experts, choice);
    std::erase_if(experts, [&](const Entry& expert) { return !std::isfinite(x[expert.id]); });
  }
  choice.ids.resize(config.topk);
  if (!enough || std::ssize(experts) < config.topk) {
    std::iota(choice.ids.begin(), choice.ids.end(), 0);
    choice.weights.assign(config.topk, 1.0F / static_cast<float>(config.topk));
    return choice;
  }
  SortBestFirst(experts);
  choice.ambiguous |= CouldSwap(experts, config.topk);
  for (int64_t slot = 0; slot < config.topk; ++slot) choice.ids[slot] = experts[slot].id;
  Weigh(rules, scores, choice);
  return choice;
}

Choice WeighGiven(const Rules& rules, const Tensor& logits, int64_t row, std::vector<int64_t> ids) {
  Choice choice = {std::move(ids)};
  Weigh(rules, Scores(rules, Row(logits, row)), choice);
  return choice;
}

}  // namespace moeroute::test
