#include "kernels/gate/gate.h"

#include "kernels/checker.h"
#include "kernels/fields.h"
#include "kernels/gate/stage.h"
#include "kernels/size_limits.h"

namespace moeroute::kernels {

void ListFields(Gate& op, FieldList& fields) {
  fields.Activations("hidden_states", op.hidden_states);
  fields.Constant("gate_weight", op.gate_weight);
  fields.Constant("gate_bias", op.gate_bias);
  fields.Output("out.logits", op.out.logits);
}

bool CheckGate(const Gate& op, Checker& check) {
  const Tensor& states = op.hidden_states;
  const Tensor& weight = op.gate_weight;
  if (!check.Matrix("gate_weight", weight, kFloatTypes, "[experts, hidden]") ||
      !check.Matrix("hidden_states", states, kFloatTypes, "[tokens, hidden]")) {
    return false;
  }
  check.That(weight.columns() == states.columns(),
             "gate_weight must be [experts, hidden], with the %d columns of hidden_states, got "
             "[%d, %d]",
             states.columns(), weight.rows(), weight.columns());
  check.That(weight.dtype == states.dtype || weight.dtype == DType::kFloat32,
             "gate_weight.dtype must be float32 or that of hidden_states (%s), got %s",
             NameOf(states.dtype), NameOf(weight.dtype));
  check.Range("gate_weight's row count", weight.rows(), 1, kMaxExperts);
  check.Range("gate_weight's column count", weight.columns(), 1, kMaxHiddenSize);
  check.Range("hidden_states' row count", states.rows(), 0, kMaxTokens);
  check.That(states.rows() * weight.rows() <= kMaxOutputElements,
             "tokens times experts must be at most %d for a gate, got %d times %d",
             kMaxOutputElements, states.rows(), weight.rows());
  return check.OptionalByExpert("gate_bias", op.gate_bias, kFloatTypes, weight.rows());
}

void Validate(const Gate& op, Checker& check) {
  if (!CheckGate(op, check)) return;
  check.Output("out.logits",
               Tensor::Matrix(DType::kFloat32, op.hidden_states.rows(), op.gate_weight.rows()));
}

void Lower(const Gate& op, Pipeline& pipeline) {
  pipeline.Add<GateStage>().args = {.rows = Narrow(op.hidden_states.rows()),
                                    .experts = Narrow(op.gate_weight.rows()),
                                    .hidden = Narrow(op.gate_weight.columns()),
                                    .states = FloatsOf(op.hidden_states),
                                    .states_stride = op.hidden_states.stride(),
                                    .weight = FloatsOf(op.gate_weight),
                                    .bias = FloatsOf(op.gate_bias),
                                    .logits = op.out.logits.as<float>()};
}

}  // namespace moeroute::kernels
