#include "kernels/compare/compare.h"

#include <algorithm>

#include "kernels/compare/verdict_cuda.h"
#include "kernels/cuda/runtime.h"
#include "kernels/engine/call.h"
#include "kernels/select/stage.h"

namespace moeroute::kernels {
namespace {

// Four units in the last place, or what a sum of float32 scores may lose.
float RoundingOf(DType logits) {
  if (logits == DType::kFloat32) return 1e-5F;
  return logits == DType::kFloat16 ? 0x1p-8F : 0x1p-5F;
}

absl::Status Check(const Route& ours, const Comparison& with) {
  const auto& [weights, ids, counts, own_logits, own_ids] = with;
  Operator op = ours;
  const FieldList tensors = FieldsOf(op).GivenTensors();
  RETURN_IF_ERROR(CheckCall(op, tensors, Checker::Tables::kTrust).status());
  Checker check(Checker::Tables::kTrust);
  check.That(ours.logits.given() && !ours.balanced && ours.out.weights.given() &&
                 ours.out.ids.columns() == ours.config.topk && ours.out.ids.given(),
             "ours must be a selection from logits, with its outputs");
  check.Matrix("weights", weights, kFloatTypes, "[tokens, topk]");
  check.Matrix("ids", ids, kIdTypes, "[tokens, topk]");
  check.That(weights.shape == ours.out.ids.shape && ids.shape == ours.out.ids.shape,
             "weights and ids must have our shape (%s), got %s and %s", ours.out.ids.ToString(),
             weights.ToString(), ids.ToString());
  check.OptionalVector("counts", counts, {DType::kInt64}, kLikenesses, "one a likeness");
  const auto beside = [&](const Tensor& tensor) { return tensor.device == counts.device; };
  check.That(!own_logits.given() ||
                 (own_logits.dtype == DType::kFloat32 && own_logits.shape == ours.logits.shape &&
                  own_ids.dtype == DType::kInt32 && own_ids.shape == ids.shape &&
                  beside(own_logits) && beside(own_ids)),
             "own_logits and own_ids must be like our logits and ids, got %s and %s",
             own_logits.ToString(), own_ids.ToString());
  check.That(beside(weights) && beside(ids) && std::ranges::all_of(tensors, beside, &Field::tensor),
             "every tensor must be on the device of counts (%s), got another",
             counts.device.ToString());
  return check.status();
}

}  // namespace

absl::Status Compare(const Route& ours, const Comparison& with, Stream stream) {
  RETURN_IF_ERROR(Check(ours, with));
  const auto& [weights, ids, counts, own_logits, own_ids] = with;
  Pipeline pipeline;
  Lower(ours, pipeline);
  const CompareArgs args = {pipeline.Find<SelectStage>()->args,
                            FloatsOf(weights),
                            IntegersOf(ids),
                            RoundingOf(ours.logits.dtype),
                            counts.as<int64_t>(),
                            own_logits.as<float>(),
                            IntegersOf(own_ids)};
  if (counts.device.is_cuda()) {
    return OnDevice(counts.device,
                    [&] { return CudaStatus(LaunchCompare(args, stream), "comparing routes"); });
  }
  for (int32_t row = 0; row < args.ours.rows; ++row)
    ++args.counts[LikenessOf(args, row, FaultsOf(args, row, 0, 1))];
  return absl::OkStatus();
}

}  // namespace moeroute::kernels
