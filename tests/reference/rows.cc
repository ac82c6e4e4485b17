#include "tests/reference/rows.h"

#include <algorithm>
#include <cmath>

namespace moeroute::test {
namespace {

struct Token {
  Values row;
  Values scales;
};

Token TokenOf(const Permute& op, int64_t number) {
  Token token;
  for (int64_t i = 0; i < op.hidden_states.columns(); ++i)
    token.row.push_back(At(op.hidden_states, number, i));
  for (int64_t i = 0; op.scales.given() && i < op.scales.columns(); ++i)
    token.scales.push_back(At(op.scales, number, i));
  if (op.group_size < 0) return token;
  const int64_t size = op.group_size > 0 ? op.group_size : std::ssize(token.row);
  for (auto group = token.row.begin(); group != token.row.end(); group += size) {
    float largest = op.group_size > 0 ? 1e-10F : 1.0F / 512;
    for (const double x : std::span(group, size)) {
      if (std::isfinite(x)) largest = std::max(largest, static_cast<float>(std::abs(x)));
    }
    float scale = largest / 448;
    if (op.power_of_two)
      scale = static_cast<float>(std::exp2(std::ceil(std::log2(std::max<double>(scale, 1e-10)))));
    token.scales.push_back(scale);
    for (double& x : std::span(group, size))
      x = std::isfinite(x) ? Rounded(DType::kFloat8, static_cast<float>(x) / scale) : NAN;
  }
  return token;
}

// A row whose token is -1 is padding.
void AddRows(const Permute& op, const std::vector<int64_t>& token_of_row, Results& results) {
  const int64_t hidden = op.hidden_states.columns();
  const int64_t groups = op.scales.given()   ? op.scales.columns()
                         : op.group_size > 0 ? hidden / op.group_size
                                             : op.group_size + 1;
  const int64_t count = std::ssize(token_of_row);
  const int64_t pitch = (count + 3) / 4 * 4;
  Values& rows = results["rows"];
  Values scales(groups * (op.transposed_scales ? pitch : count));
  for (int64_t row = 0; row < count; ++row) {
    const Token token = token_of_row[row] < 0 ? Token{Values(hidden), Values(groups)}
                                              : TokenOf(op, token_of_row[row]);
    rows.insert(rows.end(), token.row.begin(), token.row.end());
    for (int64_t i = 0; i < groups; ++i)
      scales[op.transposed_scales ? i * pitch + row : row * groups + i] = token.scales[i];
  }
  if (groups > 0) results["scales"] = scales;
}

// -1 if it is no local expert's.
int64_t LocalId(int64_t id, const Tensor& map, int64_t experts, int64_t local_experts) {
  if (id < 0 || id >= experts) return -1;
  const auto local = map.given() ? static_cast<int64_t>(At(map, id)) : id;
  return local >= 0 && local < local_experts ? local : -1;
}

}  // namespace

void AddQuantized(const Quantize& op, Results& results) {
  std::vector<int64_t> tokens(op.hidden_states.rows());
  for (int64_t i = 0; i < std::ssize(tokens); ++i) tokens[i] = i;
  AddRows({.hidden_states = op.hidden_states,
           .group_size = op.group_size,
           .power_of_two = op.power_of_two,
           .transposed_scales = op.transposed_scales},
          tokens, results);
}

void AddPermuted(const Routes& routes, const Permute& op, Results& results) {
  const int64_t experts = op.num_local_experts > 0 ? op.num_local_experts : op.num_experts;
  const int64_t count = std::ssize(routes.ids);
  std::map<int64_t, std::vector<int64_t>> by_expert;
  for (int64_t route = 0; route < count; ++route)
    by_expert[LocalId(routes.ids[route], op.expert_map, op.num_experts, experts)].push_back(route);
  Values& row_of_route = results["row_of_route"] = Values(count, -1);
  Values& expert_of_row = results["expert_of_row"];
  std::vector<int64_t> token_of_row;
  const auto pad_to = [&](int64_t rows) {
    token_of_row.resize((rows + op.block_size - 1) / op.block_size * op.block_size, -1);
    expert_of_row.resize(token_of_row.size(), -1);
  };
  for (int64_t expert = 0; expert < experts; ++expert) {
    for (const int64_t route : by_expert[expert]) {
      row_of_route[route] = static_cast<double>(token_of_row.size());
      token_of_row.push_back(route / routes.columns);
      expert_of_row.push_back(static_cast<double>(expert));
    }
    results["expert_ends"].push_back(static_cast<double>(token_of_row.size()));
    pad_to(std::ssize(token_of_row));
  }
  pad_to(count + std::min(count, experts) * (op.block_size - 1));
  if (op.hidden_states.given()) AddRows(op, token_of_row, results);
}

void AddCombined(const Combine& op, Results& results) {
  int64_t topk = op.topk;
  int64_t routes = op.rows.rows();
  for (const Tensor& tensor : {op.weights, op.row_of_route, op.topk_ids}) {
    if (tensor.given()) std::tie(topk, routes) = std::pair(tensor.columns(), tensor.size());
  }
  const int64_t experts = op.expert_map.given() ? op.expert_map.rows() : INT32_MAX;
  Values& sums = results["hidden_states"];
  for (int64_t token = 0; token < routes / topk; ++token) {
    for (int64_t i = 0; i < op.rows.columns(); ++i) {
      float sum = 0;
      for (int64_t slot = 0; slot < topk; ++slot) {
        const auto of = [&](const Tensor& tensor, int64_t otherwise) {
          return tensor.given() ? At(tensor, token, slot) : static_cast<double>(otherwise);
        };
        const auto row = static_cast<int64_t>(of(op.row_of_route, token * topk + slot));
        const auto id = static_cast<int64_t>(of(op.topk_ids, 0));
        if (row >= 0 && row < op.rows.rows() && LocalId(id, op.expert_map, experts, INT32_MAX) >= 0)
          sum += static_cast<float>(of(op.weights, 1)) * static_cast<float>(At(op.rows, row, i));
      }
      sum *= static_cast<float>(op.scale);
      if (op.shared.given()) sum += static_cast<float>(At(op.shared, token, i));
      sums.push_back(Rounded(op.rows.dtype, sum));
    }
  }
}

}  // namespace moeroute::test
