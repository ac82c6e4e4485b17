#include "lane/client/exchange.h"

#include "kernels/engine/tensor_memory.h"

namespace moeroute::lane {

absl::Status Exchange::Attach(Setup& setup) {
  RETURN_IF_ERROR(MergedLane::Attach(setup));
  ring_ = RingLayout(memory_->spec.shape);
  missing_state_ = kernels::RowState::kDead;  // It is that source's step that fails.
  harmless_inputs_ |= 1U << HiddenStatesNumber();
  return absl::OkStatus();
}

absl::StatusOr<Route::Outputs> Exchange::Finish(Stream stream) {
  char* const tokens = channel_.outputs + layout_.output_bytes();
  ASSIGN_OR_RETURN(Route::Outputs outputs, Merge({ring_.tokens, tokens}, stream));
  outputs.hidden_states = kernels::DenseAt(
      TensorOf(memory_->spec.shape.tokens, step_.sources.total_rows), tokens, endpoint_->device());
  outputs.hidden_states.owner = outputs_.data;
  waited_ = step_;
  replied_ = false;
  uncounted_ids_ = channel_.routes_in_line ? outputs.ids : Tensor();
  return outputs;
}

absl::Status Exchange::Reply(const Tensor& output, Stream stream, bool latest) {
  ASSIGN_OR_RETURN(const Exclusive::Held held, exclusive_.Enter());
  // On a GPU the last reply may have been refused after it had returned.
  if (!waited_ || (replied_ && !latest))
    return absl::FailedPreconditionError("a lane has no step to reply to: wait for one first");
  const Sources& sources = waited_->sources;
  ASSIGN_OR_RETURN(const Rows rows,
                   InputChecker{endpoint_->device()}.CheckTokens(
                       "output", output, memory_->spec.shape.tokens, sources.total_rows));
  const Tensor ids = std::exchange(uncounted_ids_, {});
  RETURN_IF_ERROR(endpoint_->InOrder(stream, [&] {
    RETURN_IF_ERROR(endpoint_->Do(
        ReplyCall{channel_.state, channel_.failures, latest, rows, ring_.reply, sources}, stream));
    // Only now, when no source waits for it.
    return ids.given() ? AddToLedger(waited_->plan.value_or(0), ids, stream) : absl::OkStatus();
  }));
  replied_ = true;
  return endpoint_->TakeFailures(stream);
}

}  // namespace moeroute::lane
