#include "tests/support/calls.h"

#include <cstring>

#include "kernels/engine/tensor_memory.h"
#include "tests/reference/values.h"

namespace moeroute::test {

std::span<const Model> Models() {
  using enum ScoringFunc;
  const auto flat = [](int64_t experts, int64_t topk, ScoringFunc scoring, bool renormalize,
                       double scale = 1, bool on_logits = false) {
    return RouterConfig{experts,           topk,        1,     1,        scoring,
                        GroupScore::kAuto, renormalize, scale, on_logits};
  };
  static const auto& models = *new std::vector<Model>{
      {"DeepSeek-V3", {256, 8, 8, 4, kSigmoid, GroupScore::kTop2Sum, true, 2.5}, true},
      {"DeepSeek-V2", {160, 6, 8, 3, kSoftmax, GroupScore::kMax, false, 16}},
      {"DeepSeek-V2-Lite", flat(64, 6, kSoftmax, false)},
      {"DeepSeek-V4-Flash", flat(256, 6, kSqrtSoftplus, true, 1.5), true},
      {"DeepSeek-V4-Pro", flat(384, 6, kSqrtSoftplus, true, 2.5), true},
      {"Kimi-K2", flat(384, 8, kSigmoid, true, 2.827), true},
      {"Kimi-K3", flat(896, 16, kSigmoid, true), true},
      {"GLM-4.5", flat(160, 8, kSigmoid, true, 2.5), true},
      {"GLM-4.5-Air", flat(128, 8, kSigmoid, true), true},
      {"GLM-5, MiniMax-M2", flat(256, 8, kSigmoid, true, 2.5), true},
      {"Qwen3", flat(128, 8, kSoftmax, true)},
      {"Qwen3-Next", flat(512, 10, kSoftmax, true)},
      {"Mixtral", flat(8, 2, kSoftmax, true)},
      {"gpt-oss-20b", flat(32, 4, kSoftmax, true, 1, true)},
      {"gpt-oss-120b", flat(128, 4, kSoftmax, true, 1, true)},
      {"Llama-4-Scout", flat(16, 1, kSigmoid, false, 1, true)},
      {"Llama-4-Maverick", flat(128, 1, kSigmoid, false, 1, true)},
      {"Step-3", flat(48, 3, kSoftmax, false)},
      {"Step-3.7-Flash", flat(288, 8, kSigmoid, true, 3), true},
      {"Nemotron-3-Nano", flat(128, 6, kSigmoid, true, 2.5), true},
      {"Nemotron-3-Super", flat(512, 22, kSigmoid, true, 5), true}};
  return models;
}

Tensor NormalVector(Random& random, int64_t size, double deviation, DType dtype) {
  Tensor tensor = OrDie(kernels::Allocate(Tensor::Vector(dtype, size), Device::Cpu()));
  std::normal_distribution<double> normal(0, deviation);
  for (int64_t i = 0; i < size; ++i) Set(tensor, i, 0, normal(random));
  return tensor;
}

Tensor NormalMatrix(Random& random, int64_t rows, int64_t columns, DType dtype) {
  Tensor tensor = NormalVector(random, rows * columns, 1, dtype);
  tensor.rank = 2;
  tensor.shape = {rows, columns};
  return tensor;
}

Route RouteFor(const Model& model, int64_t rows, DType dtype, Random& random) {
  const int64_t experts = model.config.num_experts;
  return {.config = model.config,
          .logits = NormalMatrix(random, rows, experts, dtype),
          .bias = model.has_bias ? NormalVector(random, experts, 0.1) : Tensor()};
}

absl::Status RunOn(const Router& router, Operator& op, const CallOptions& options) {
  return std::visit(
      [&](auto& call) {
        ASSIGN_OR_RETURN(call.out, router.Run(call, options));
        return absl::OkStatus();
      },
      op);
}

Operator WithTensors(Operator op, const std::function<Tensor(const kernels::Field&)>& replace) {
  for (const kernels::Field& field : kernels::FieldsOf(op).GivenTensors()) {
    field.tensor() = replace(field);
  }
  return op;
}

Operator CopiedTo(Device device, const Operator& op) {
  return WithTensors(op, [device](const kernels::Field& field) {
    return OrDie(kernels::Clone(field.tensor(), device, nullptr));
  });
}

std::string FirstDifference(Operator a, Operator b) {
  const kernels::FieldList others = kernels::FieldsOf(b);
  for (const kernels::Field& field : kernels::FieldsOf(a)) {
    if (field.role != kernels::Role::kOutput) continue;
    const Tensor mine = OrDie(kernels::Clone(field.tensor(), Device::Cpu(), nullptr));
    const Tensor other =
        OrDie(kernels::Clone(others.Find(field.name)->tensor(), Device::Cpu(), nullptr));
    if (mine.ToString() != other.ToString() ||
        (mine.size() > 0 && std::memcmp(mine.data, other.data, mine.span_bytes()) != 0)) {
      return std::string(field.name);
    }
  }
  return "";
}

}  // namespace moeroute::test
