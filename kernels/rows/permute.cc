// Quantize and Permute, which is the same with a table of rows.
#include <algorithm>

#include "kernels/checker.h"
#include "kernels/fields.h"
#include "kernels/group/stage.h"
#include "kernels/rows/rows.h"
#include "kernels/rows/stage.h"
#include "kernels/size_limits.h"

namespace moeroute::kernels {
namespace {

constexpr DTypes kRowTypes = {DType::kFloat32, DType::kFloat16, DType::kBfloat16, DType::kFloat8};

// A Quantize is this without ids.
Permute AsPermute(const Quantize& op) {
  return {.hidden_states = op.hidden_states,
          .group_size = op.group_size,
          .power_of_two = op.power_of_two,
          .transposed_scales = op.transposed_scales,
          .out = {op.out.rows, op.out.scales}};
}

bool Quantizes(const Permute& op) { return op.group_size != Permute::kUnquantized; }

int64_t GroupsOf(const Permute& op) {
  if (!Quantizes(op)) return op.scales.given() ? op.scales.columns() : 0;
  return op.group_size == 0 ? 1 : op.hidden_states.columns() / op.group_size;
}

int64_t LocalExperts(const Permute& op) {
  return op.num_local_experts != 0 ? op.num_local_experts : op.num_experts;
}

bool CheckStates(const Permute& op, Checker& check) {
  const Tensor& states = op.hidden_states;
  if (!check.Rows("hidden_states", states, Quantizes(op) ? kFloatTypes : kRowTypes, kMaxTokens))
    return false;
  if (states.dtype == DType::kFloat8) {
    return check.Matrix("scales", op.scales, {DType::kFloat32}, "[tokens, groups]") &&
           check.That(op.scales.rows() == states.rows() && op.scales.columns() > 0 &&
                          states.columns() % op.scales.columns() == 0,
                      "scales must have a row for each token (%d), and columns that divide the "
                      "hidden size (%d), got %s",
                      states.rows(), states.columns(), op.scales.ToString());
  }
  return check.Absent("scales", op.scales, "unless hidden_states is float8_e4m3fn") &&
         check.That(!Quantizes(op) || op.group_size == 0 ||
                        (op.group_size > 0 && states.columns() % op.group_size == 0),
                    "group_size must be 0 or a positive divisor of the hidden size (%d), got %d",
                    states.columns(), op.group_size);
}

void DeclareRows(const Permute& op, int64_t rows, Checker& check) {
  const DType dtype = Quantizes(op) ? DType::kFloat8 : op.hidden_states.dtype;
  check.OutputRows("out.rows", Tensor::Matrix(dtype, rows, op.hidden_states.columns()));
  if (const int64_t groups = GroupsOf(op); groups > 0) {
    check.Output("out.scales",
                 op.transposed_scales
                     ? Tensor::Matrix(DType::kFloat32, groups, CeilDiv<int64_t>(rows, 4) * 4)
                     : Tensor::Matrix(DType::kFloat32, rows, groups));
  }
}

void AddScatter(const Permute& op, Pipeline& pipeline) {
  const Tensor& states = op.hidden_states;
  const Tensor& rows = op.out.rows;
  const int64_t groups = GroupsOf(op);
  const int64_t scale_rows = op.transposed_scales ? op.out.scales.columns() : rows.rows();
  const int64_t first_padding = op.topk_ids.given() ? 0 : rows.rows();
  const bool follows_a_stage = !pipeline.stages().empty();
  pipeline.Add<ScatterStage>().args = {
      .states = states.as<char>(),
      .dtype = states.dtype,
      .states_pitch = states.stride() * SizeOf(states.dtype),
      .tokens = Narrow(states.rows()),
      .hidden = Narrow(states.columns()),
      .groups = Narrow(groups),
      .given_scales = op.scales.as<float>(),
      .quantizes = Quantizes(op),
      .least_magnitude = op.group_size == 0 ? 0x1p-9F : 1e-10F,  // As vLLM's.
      .power_of_two = op.power_of_two,
      .row_of_route = op.out.row_of_route.as<int32_t>(),
      .topk = Narrow(op.topk_ids.columns()),
      .row_count = Narrow(rows.rows()),
      .rows = rows.as<char>(),
      .row_bytes = Narrow(rows.columns() * SizeOf(rows.dtype)),
      .scales = op.out.scales.as<float>(),
      .scales_row_stride = op.transposed_scales ? 1 : groups,
      .scales_group_stride = op.transposed_scales ? scale_rows : 1,
      .first_padding = Narrow(op.skip_padding ? scale_rows : first_padding),
      .scale_rows = Narrow(scale_rows),
      .expert_of_row = op.out.expert_of_row.as<int32_t>(),
      .states_are_ready = follows_a_stage};
}

}  // namespace

void ListFields(Quantize& op, FieldList& fields) {
  fields.Activations("hidden_states", op.hidden_states);
  fields.Parameter("group_size", op.group_size);
  fields.Parameter("power_of_two", op.power_of_two);
  fields.Parameter("transposed_scales", op.transposed_scales);
  fields.Output("out.rows", op.out.rows);
  fields.Output("out.scales", op.out.scales);
}

void Validate(const Quantize& op, Checker& check) {
  if (check.Range("group_size", op.group_size, 0, kMaxHiddenSize) &&
      CheckStates(AsPermute(op), check)) {
    DeclareRows(AsPermute(op), op.hidden_states.rows(), check);
  }
}

void Lower(const Quantize& op, Pipeline& pipeline) { AddScatter(AsPermute(op), pipeline); }

void ListFields(Permute& op, FieldList& fields) {
  fields.Activations("hidden_states", op.hidden_states);
  fields.Input("topk_ids", op.topk_ids);
  fields.Input("scales", op.scales);
  fields.Constant("expert_map", op.expert_map);
  fields.Input("live_rows", op.live_rows);
  fields.Parameter("num_experts", op.num_experts);
  fields.Parameter("num_local_experts", op.num_local_experts);
  fields.Parameter("block_size", op.block_size);
  fields.Parameter("group_size", op.group_size);
  fields.Parameter("power_of_two", op.power_of_two);
  fields.Parameter("transposed_scales", op.transposed_scales);
  fields.Parameter("skip_padding", op.skip_padding);
  fields.Output("out.rows", op.out.rows);
  fields.Output("out.scales", op.out.scales);
  fields.Output("out.row_of_route", op.out.row_of_route);
  fields.Output("out.expert_of_row", op.out.expert_of_row);
  fields.Output("out.expert_ends", op.out.expert_ends);
}

void Validate(const Permute& op, Checker& check) {
  const Tensor& ids = op.topk_ids;
  const Tensor& states = op.hidden_states;
  if (!check.TopkIds(ids, op.live_rows) ||
      !check.Range("num_experts", op.num_experts, 1, kMaxExperts) ||
      !check.Range("num_local_experts", op.num_local_experts, 0, op.num_experts, "num_experts") ||
      !check.Range("block_size", op.block_size, 1, kMaxOutputElements) ||
      !check.OptionalVector("expert_map", op.expert_map, {DType::kInt32}, op.num_experts,
                            "one an expert") ||
      !check.That(op.expert_map.given() || LocalExperts(op) == op.num_experts,
                  "num_local_experts must be 0 or num_experts without expert_map, got %d",
                  op.num_local_experts)) {
    return;
  }
  const int64_t needed = ids.size() + std::min(ids.size(), LocalExperts(op)) * (op.block_size - 1);
  const int64_t rows = CeilDiv(needed, op.block_size) * op.block_size;
  check.That(rows <= kMaxOutputElements,
             "block_size must keep the rows within %d, got %d, which needs %d", kMaxOutputElements,
             op.block_size, rows);
  if (states.given() || Quantizes(op) || op.scales.given()) {
    if (!CheckStates(op, check) ||
        !check.That(states.rows() == ids.rows(),
                    "hidden_states must have a row for each of topk_ids' (%d), got %s", ids.rows(),
                    states.ToString())) {
      return;
    }
    DeclareRows(op, rows, check);
  }
  check.That(!op.power_of_two || Quantizes(op),
             "power_of_two must be false without group_size, got true");
  check.That(!op.transposed_scales || GroupsOf(op) > 0,
             "transposed_scales must be false without group_size or scales, got true");
  check.Output("out.row_of_route", Tensor::Matrix(DType::kInt32, ids.rows(), ids.columns()));
  check.Output("out.expert_of_row", Tensor::Vector(DType::kInt32, rows));
  check.Output("out.expert_ends", Tensor::Vector(DType::kInt32, LocalExperts(op)));
}

void Lower(const Permute& op, Pipeline& pipeline) {
  GroupArgs& args = AddGroup(pipeline, op.topk_ids, op.live_rows, op.num_experts);
  args.local_experts = Narrow(LocalExperts(op));
  args.map = op.expert_map.as<int32_t>();
  args.block_size = Divisor(op.block_size);
  args.sorted = op.out.expert_of_row.as<int32_t>();
  args.sorted_capacity = Narrow(op.out.expert_of_row.size());
  args.positions = op.out.row_of_route.as<int32_t>();
  args.ends = op.out.expert_ends.as<int32_t>();
  if (op.hidden_states.given()) AddScatter(op, pipeline);
}

}  // namespace moeroute::kernels
