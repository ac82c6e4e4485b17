#include "kernels/checker.h"
#include "kernels/fields.h"
#include "kernels/rows/rows.h"
#include "kernels/rows/stage.h"
#include "kernels/size_limits.h"

namespace moeroute::kernels {
namespace {

// [tokens, topk], by the first tensor that has that shape.
std::array<int64_t, 2> RoutesOf(const Combine& op) {
  for (const Tensor* tensor : {&op.row_of_route, &op.weights, &op.topk_ids}) {
    if (tensor->given()) return {tensor->rows(), tensor->columns()};
  }
  return {op.topk > 0 ? op.rows.rows() / op.topk : 0, op.topk};
}

}  // namespace

void ListFields(Combine& op, FieldList& fields) {
  fields.Activations("rows", op.rows);
  fields.Input("weights", op.weights);
  fields.Input("row_of_route", op.row_of_route);
  fields.Activations("shared", op.shared);
  fields.Input("topk_ids", op.topk_ids);
  fields.Constant("expert_map", op.expert_map);
  fields.Parameter("topk", op.topk);
  fields.Parameter("scale", op.scale);
  fields.Output("out.hidden_states", op.out.hidden_states);
}

void Validate(const Combine& op, Checker& check) {
  const auto [tokens, topk] = RoutesOf(op);
  const auto by_route = [&](std::string_view name, const Tensor& tensor, DTypes dtypes) {
    return !tensor.given() || (check.Matrix(name, tensor, dtypes, "[tokens, topk]") &&
                               check.That(tensor.rows() == tokens && tensor.columns() == topk,
                                          "%s must have shape [%d, %d] (tokens, topk), got %s",
                                          name, tokens, topk, tensor.ToString()));
  };
  const Tensor& rows = op.rows;
  if (!check.Rows("rows", rows, kFloatTypes, kMaxOutputElements) ||
      !by_route("row_of_route", op.row_of_route, kIdTypes) ||
      !by_route("weights", op.weights, {DType::kFloat32}) ||
      !by_route("topk_ids", op.topk_ids, kIdTypes) || !check.Range("topk", topk, 1, kMaxExperts) ||
      !check.Range("the token count", tokens, 0, kMaxTokens) || !check.Routes(tokens, topk)) {
    return;
  }
  check.That(op.topk == 0 || op.topk == topk,
             "topk must be the column count of weights, row_of_route and topk_ids (%d), got %d",
             topk, op.topk);
  check.That(op.row_of_route.given() || rows.rows() == tokens * topk,
             "rows must have a row for each route (%d tokens of %d) without row_of_route, got %s",
             tokens, topk, rows.ToString());
  const Tensor sums = Tensor::Matrix(rows.dtype, tokens, rows.columns());
  const Tensor& shared = op.shared;
  check.That(!shared.given() ||
                 (shared.dtype == sums.dtype && shared.rank == 2 && shared.shape == sums.shape),
             "shared must be %s, like the result, got %s", sums.ToString(), shared.ToString());
  if (!op.topk_ids.given()) check.Absent("expert_map", op.expert_map, "without topk_ids");
  check.OptionalVector("expert_map", op.expert_map, {DType::kInt32}, op.expert_map.rows(),
                       "one an expert");
  check.FiniteFloat("scale", op.scale);
  check.OutputRows("out.hidden_states", sums);
}

void Lower(const Combine& op, Pipeline& pipeline) {
  const auto [tokens, topk] = RoutesOf(op);
  pipeline.Add<SumStage>().args = {
      .tokens = Narrow(tokens),
      .topk = Narrow(topk),
      .hidden = Narrow(op.rows.columns()),
      .dtype = op.rows.dtype,
      .rows = op.rows.data,
      .rows_stride = op.rows.stride(),
      .row_count = Narrow(op.rows.rows()),
      .weights = op.weights.as<float>(),
      .row_of_route = IntegersOf(op.row_of_route),
      .ids = IntegersOf(op.topk_ids),
      .expert_map = op.expert_map.as<int32_t>(),
      .experts = op.expert_map.given() ? Narrow(op.expert_map.rows()) : INT32_MAX,
      .scale = static_cast<float>(op.scale),
      .shared = op.shared.data,
      .shared_stride = op.shared.given() ? op.shared.stride() : 0,
      .sums = op.out.hidden_states.data};
}

}  // namespace moeroute::kernels
