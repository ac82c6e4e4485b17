#include "lane/client/plain_lane.h"

namespace moeroute::lane {

using Held = Exclusive::Held;

absl::StatusOr<Tensor> PlainLane::Logits(uint32_t plan, int64_t rows) {
  ASSIGN_OR_RETURN(const Held held, exclusive_.Enter());
  if (layout_.plans()[plan]->has_gate())
    return Invalid("plan must take logits, got one with a gate, which takes hidden_states");
  RETURN_IF_ERROR(InputChecker({}, layout_.max_tokens()).CheckRows("logits", rows));
  ASSIGN_OR_RETURN(const Frame* const frame, layout_.FrameOf({plan, static_cast<uint32_t>(rows)}));
  return frame->call.logits;
}

absl::StatusOr<SubmitCall> PlainLane::Prepare(uint32_t plan, const Route& inputs) {
  const kernels::FieldList fields = FieldsOf(inputs);
  RETURN_IF_ERROR(CheckParameters(fields, layout_.plans()[plan].get()));
  const InputChecker checker = {endpoint_->device(), layout_.max_tokens()};
  ASSIGN_OR_RETURN(const GivenInputs given, checker.Check(fields, layout_.shapes(plan)));
  request_ = {plan, static_cast<uint32_t>(given.rows), given.bits};
  SubmitCall call = {ChannelFor(plan), request_, given.live_rows};
  ASSIGN_OR_RETURN(const Frame* const frame, layout_.FrameOf(call.request));
  for (int number = 0; number < kMaxInputs; ++number) {
    char* const own = frame->inputs[number];
    if (own == nullptr) continue;
    const auto copy_to = [&](char* to) {
      call.copies[call.copy_count++] = {given.arrays[number], to,
                                        layout_.shapes(plan)[number].row_bytes()};
    };
    if (servers_inputs_ != nullptr && !call.lane.withholds)
      copy_to(servers_inputs_ + (own - inputs_.as<char>()));
    if (given.arrays[number].data != own) copy_to(own);
  }
  return call;
}

absl::Status PlainLane::Submit(uint32_t plan, const Route& inputs, Stream stream) {
  ASSIGN_OR_RETURN(Held held, BeginStep(stream));
  ASSIGN_OR_RETURN(const SubmitCall call, Prepare(plan, inputs));
  RETURN_IF_ERROR(endpoint_->DoInOrder(call, stream));
  held.get_deleter().after = Exclusive::kInStep;
  return absl::OkStatus();
}

absl::StatusOr<Route::Outputs> PlainLane::Run(uint32_t plan, const Route& inputs, Stream stream) {
  ASSIGN_OR_RETURN(const Held held, BeginStep(stream));
  RETURN_IF_ERROR(PlaceOutputsForThisThread());
  ASSIGN_OR_RETURN(const SubmitCall call, Prepare(plan, inputs));
  return SubmitAndWait(&call, stream);
}

absl::StatusOr<Route::Outputs> PlainLane::SubmitAndWait(const SubmitCall* submit, Stream stream) {
  ASSIGN_OR_RETURN(const Frame* const frame, layout_.FrameOf(request_));
  const WaitCall wait = {ChannelFor(static_cast<uint32_t>(request_.plan)), frame->output_bytes};
  const int32_t* const live_rows = &channel_.state->live;
  RETURN_IF_ERROR(endpoint_->InOrder(stream, [&]() -> absl::Status {
    if (endpoint_->device().is_cuda()) {
      ASSIGN_OR_RETURN(const auto fused, frame->Fused(live_rows));
      const std::optional<cudaError_t> small =
          fused ? TryLaunchSmallStep(submit, wait, fused->select, fused->groups,
                                     endpoint_->queue(stream))
                : std::nullopt;
      if (small) return kernels::Launched(*small);
    }
    if (submit != nullptr) RETURN_IF_ERROR(endpoint_->Do(*submit, stream));
    RETURN_IF_ERROR(endpoint_->Do(wait, stream));
    return RunUnlessServed(*frame, live_rows, stream);
  }));
  return frame->call.out;
}

}  // namespace moeroute::lane
