#include "lane/client/merged_lane.h"

#include "lane/client/membership.h"

namespace moeroute::lane {

absl::Status MergedLane::Attach(Setup& setup) {
  RETURN_IF_ERROR(Owner::Attach(setup));
  if (setup.options.on_missing == OnMissing::kSkip) missing_state_ = kernels::RowState::kDead;
  for (int number = 0; number < kMaxInputs; ++number) {
    const bool is_mask = memory_->spec.shape.inputs[number].dtype == DType::kUint8;
    harmless_inputs_ |= uint32_t{is_mask} << number;
  }
  for (const SharedMemory::Source& source : memory_->sources) {
    RingPair& rings = rings_.emplace_back(nullptr, source.gpu_ring.region.as<Ring>());
    ASSIGN_OR_RETURN(rings.host, endpoint_->AddressOf<Ring>(source.ring.region));
    endpoint_->Keep(source.gpu_ring.region.data);
  }
  return absl::OkStatus();
}

absl::Status MergedLane::Expect(std::optional<uint32_t> plan, std::span<const int64_t> rows,
                                const StepName& name, Stream stream,
                                std::optional<int64_t> block_size) {
  ASSIGN_OR_RETURN(Exclusive::Held held, BeginStep(stream));
  if (!plan && memory_->spec.shape.tokens.dtype == DType::kNone)
    return Invalid("plan must be given to a lane without hidden_size, got none");
  Step step = {plan};
  ASSIGN_OR_RETURN(step.sources, layout_.SourcesOf(rows, rings_));
  ASSIGN_OR_RETURN(const NameRef checked,
                   CheckName(name, plan ? layout_.layer(*plan) : kNoLayer, endpoint_->device()));
  const Request request = Layout::MergedRequest(plan.value_or(0), step.sources);
  if (block_size) {
    if (!plan) return Invalid("block_size must not be given without a plan, got %d", *block_size);
    RETURN_IF_ERROR(layout_.CheckBlockSize(*plan, *block_size));
    step.block_size = {1, kernels::Narrow(*block_size)};
    RETURN_IF_ERROR(layout_.FrameOf(request, step.block_size).status());
  }
  RETURN_IF_ERROR(
      endpoint_->DoInOrder(ExpectCall{ChannelFor(plan), checked, plan.has_value(), request,
                                      step.block_size, step.sources.count, step.sources.rows},
                           stream));
  step_ = step;
  held.get_deleter().after = Exclusive::kInStep;
  return absl::OkStatus();
}

absl::StatusOr<Route::Outputs> MergedLane::Merge(const Gathering::Input& tokens, Stream stream) {
  MergeCall call = {ChannelFor(step_.plan), memory_->spec.source_timeout_ns, 0, {step_.sources}};
  Gathering& gathering = call.gathering;
  const Frame* frame = nullptr;
  if (step_.plan) {
    const Request request = Layout::MergedRequest(*step_.plan, step_.sources);
    ASSIGN_OR_RETURN(frame, layout_.FrameOf(request, step_.block_size));
    gathering = layout_.GatheringOf(request, *frame, step_.sources);
    call.output_bytes = frame->output_bytes;
  }
  gathering.inputs_on_gpu = memory_->spec.inputs_on_gpu != 0;
  gathering.missing_state = missing_state_;
  gathering.tokens = tokens;
  gathering.refused = ~harmless_inputs_;
  for (const Gathering::Input& input : gathering.inputs) gathering.refused &= ~input.bit;
  // The rows' states say which are live, unless the whole step may be invalid.
  const int32_t* const live_rows = channel_.falls_back_to_no_rows ? &channel_.state->live : nullptr;
  RETURN_IF_ERROR(endpoint_->InOrder(stream, [&] {
    RETURN_IF_ERROR(endpoint_->Do(call, stream));
    if (frame == nullptr) return absl::OkStatus();
    RETURN_IF_ERROR(RunUnlessServed(*frame, live_rows, stream));
    if (channel_.routes_in_line) return absl::OkStatus();  // Its reply counts every step.
    // The server routes no step that lacks a source, so it has not counted the others' rows.
    return AddToLedger(step_.plan.value_or(0), frame->call.out.ids, stream,
                       /*only_if_missing=*/true);
  }));
  return frame != nullptr ? frame->call.out : Route::Outputs();
}

void MergedLane::GiveUp(std::optional<int64_t> source) const {
  const auto& sources = memory_->sources;
  uint32_t chosen = source ? 1U << *source : 0;
  for (size_t i = 0; !source && i < sources.size(); ++i) {
    const Awaited awaited = sources[i].ring.region.as<Ring>()->awaited.Load();
    if (awaited.behind || awaited.overdue || !HasLiveSource(sources[i].ring.descriptor))
      chosen |= 1U << i;
  }
  for (size_t i = 0; i < sources.size(); ++i) {
    Ring& ring = *sources[i].ring.region.as<Ring>();
    if (chosen == 0 || (chosen >> i & 1) != 0) ring.given_up.Put(ring.sent.holder.Load() + 1);
  }
}

}  // namespace moeroute::lane
