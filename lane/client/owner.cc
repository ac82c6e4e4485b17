#include "lane/client/owner.h"

#include "kernels/engine/call.h"
#include "kernels/engine/tensor_memory.h"
#include "lane/client/naming.h"
#include "lane/protocol/count_call.h"

namespace moeroute::lane {

using Held = Exclusive::Held;

absl::StatusOr<std::unique_ptr<Owner>> Owner::Open(Layout layout, const LaneOptions& options,
                                                   std::shared_ptr<const SharedMemory> memory) {
  std::unique_ptr<Owner> owner(new Owner);
  owner->memory_ = std::move(memory);
  owner->layout_ = std::move(layout);
  ASSIGN_OR_RETURN(owner->end_, End::Open(options.device));
  RETURN_IF_ERROR(owner->Attach(options));
  return owner;
}

absl::Status Owner::Attach(const LaneOptions& options) {
  const Device device = end_->device();
  for (const std::shared_ptr<kernels::Plan>& plan : layout_.plans()) {
    RETURN_IF_ERROR(plan->LoadOnto(device));
    end_->Keep(plan);
  }
  ring_ = RingLayout(memory_->terms.shape);
  for (const SharedMemory::Source& source : memory_->sources) {
    RingPair& rings = rings_.emplace_back(nullptr, source.gpu_ring.region.as<Ring>());
    ASSIGN_OR_RETURN(rings.host, end_->AddressOf<Ring>(source.ring.region));
    end_->Keep(source.gpu_ring.region.data);
  }
  const memory::Region& data = memory_->data.region;
  ASSIGN_OR_RETURN(char* const start, end_->AddressOf<char>(data));
  ASSIGN_OR_RETURN(Mailbox* const mailbox, end_->AddressOf<Mailbox>(memory_->mailbox.region));
  ASSIGN_OR_RETURN(const memory::Region state, end_->Allocate(sizeof(OwnerState)));
  end_->Keep(state.data);
  const bool server_is_near = data.device.is_cuda() && !memory_->placement.on_peer;
  channel_ = {.state = state.as<OwnerState>(),
              .mailbox = mailbox,
              .header = reinterpret_cast<DataHeader*>(start),
              .slot = start + layout_.outputs_offset(),
              .timeout_ns = memory_->terms.timeout_ns,
              .source_timeout_ns =
                  absl::ToInt64Nanoseconds(options.source_timeout.value_or(absl::ZeroDuration())),
              .to_server = server_is_near ? Reach::kThisGpu : Reach::kEverybody,
              .header_on_gpu = data.device.is_cuda(),
              .falls_back_to_no_rows = options.on_timeout == OnTimeout::kInvalid,
              .routes_in_line = RoutesInLine(options)};
  ASSIGN_OR_RETURN(totals_, end_->Allocate(layout_.ledger_bytes()));
  ASSIGN_OR_RETURN(counts_, CountReader::Open(*end_, &channel_.state->counts));

  // A late server may still be gathering into a merged lane's shared inputs.
  if (data.device == device && rings_.empty()) {
    inputs_.data = {data.data, start + Layout::kInputsOffset};
  } else {
    ASSIGN_OR_RETURN(inputs_, end_->Allocate(layout_.input_bytes()));
    servers_inputs_ = start + Layout::kInputsOffset;
  }
  return PlaceOutputs();
}

absl::Status Owner::PlaceOutputs() {
  const int64_t token_bytes = layout_.max_tokens() * ring_.tokens.row_bytes;
  ASSIGN_OR_RETURN(outputs_, end_->Allocate(layout_.output_bytes() + token_bytes));
  channel_.outputs = outputs_.as<char>();
  layout_.Place(inputs_.as<char>(), channel_.outputs, end_->device(),
                std::make_shared<std::array<std::shared_ptr<void>, 2>>(
                    std::array{inputs_.data, outputs_.data}),
                token_bytes != 0 ? channel_.outputs + layout_.output_bytes() : nullptr);
  return absl::OkStatus();
}

absl::Status Owner::PlaceOutputsForThisThread() {
  const std::thread::id thread = std::this_thread::get_id();
  if (!end_->device().is_cuda() && outputs_thread_ != thread &&
      outputs_thread_ != std::thread::id())
    RETURN_IF_ERROR(PlaceOutputs());
  outputs_thread_ = thread;
  return absl::OkStatus();
}

absl::StatusOr<Tensor> Owner::Logits(uint32_t plan, int64_t rows) {
  ASSIGN_OR_RETURN(const Held held, exclusive_.Enter());
  if (layout_.plans()[plan]->has_gate())
    return Invalid("plan must take logits, got one with a gate, which takes hidden_states");
  RETURN_IF_ERROR(InputChecker({}, layout_.max_tokens()).CheckRows("logits", rows));
  ASSIGN_OR_RETURN(const Frame* const frame, layout_.FrameOf({plan, static_cast<uint32_t>(rows)}));
  return frame->call.logits;
}

Channel Owner::StepChannel() const {
  Channel channel = channel_;
  channel.withholds = request_ && layout_.plans()[request_->plan]->has_gate() &&
                      !memory_->ServesGates(end_->device());
  return channel;
}

absl::StatusOr<SubmitCall> Owner::Prepare(uint32_t plan, const Route& inputs) {
  if (!rings_.empty())
    return Invalid("a merged lane must be given its sources' row counts, got logits");
  const InputChecker checker = {end_->device(), layout_.max_tokens()};
  ASSIGN_OR_RETURN(const GivenInputs given, checker.Check(FieldsOf(inputs), layout_.shapes(plan)));
  request_ = {plan, static_cast<uint32_t>(given.rows), given.bits};
  SubmitCall call = {StepChannel(), *request_, given.live_rows};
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

absl::Status Owner::Submit(uint32_t plan, const Route& inputs, Stream stream) {
  ASSIGN_OR_RETURN(Held held, exclusive_.Enter(Exclusive::kIdle));
  ASSIGN_OR_RETURN(const SubmitCall call, Prepare(plan, inputs));
  RETURN_IF_ERROR(end_->DoInOrder(call, stream));
  held.get_deleter().after = Exclusive::kInStep;
  return absl::OkStatus();
}

absl::StatusOr<Route::Outputs> Owner::Run(uint32_t plan, const Route& inputs, Stream stream) {
  ASSIGN_OR_RETURN(const Held held, exclusive_.Enter(Exclusive::kIdle));
  RETURN_IF_ERROR(PlaceOutputsForThisThread());
  ASSIGN_OR_RETURN(const SubmitCall call, Prepare(plan, inputs));
  return Finish(&call, stream);
}

absl::StatusOr<Route::Outputs> Owner::Wait(Stream stream) {
  ASSIGN_OR_RETURN(Held held, exclusive_.Enter(Exclusive::kInStep));
  RETURN_IF_ERROR(PlaceOutputsForThisThread());
  held.get_deleter().after = Exclusive::kIdle;
  return rings_.empty() ? Finish(nullptr, stream) : FinishMerged(stream);
}

absl::Status Owner::RunUnlessServed(const Frame& frame, Stream stream) const {
  const OwnerState& state = *channel_.state;
  // A merged step's row numbers say which rows are live.
  const int32_t* const live =
      rings_.empty() || channel_.falls_back_to_no_rows ? &state.live : nullptr;
  const auto lend = [&](size_t bytes) { return end_->Scratch(bytes); };
  if (end_->device().is_cuda()) return frame.Run(stream, live, &state.runs_here, lend);
  return state.runs_here != 0 ? frame.Run(stream, live) : absl::OkStatus();
}

absl::StatusOr<Route::Outputs> Owner::Finish(const SubmitCall* submit, Stream stream) {
  ASSIGN_OR_RETURN(const Frame* const frame, layout_.FrameOf(*request_));
  const WaitCall wait = {StepChannel(), frame->output_bytes};
  RETURN_IF_ERROR(end_->InOrder(stream, [&]() -> absl::Status {
    if (end_->device().is_cuda() && !frame->plan->has_gate()) {
      ASSIGN_OR_RETURN(const kernels::Pipeline* const route, frame->Lower(&channel_.state->live));
      const std::optional<cudaError_t> small =
          route->MayFuse()
              ? TryLaunchSmallStep(submit, wait, *route->select, route->groups, end_->queue(stream))
              : std::nullopt;
      if (small) return End::Launched(*small);
    }
    if (submit != nullptr) RETURN_IF_ERROR(end_->Do(*submit, stream));
    RETURN_IF_ERROR(end_->Do(wait, stream));
    return RunUnlessServed(*frame, stream);
  }));
  return frame->call.out;
}

absl::Status Owner::Expect(std::optional<uint32_t> plan, std::span<const int64_t> rows,
                           const StepName& name, Stream stream, std::optional<int64_t> block_size) {
  ASSIGN_OR_RETURN(Held held, exclusive_.Enter(Exclusive::kIdle));
  if (rings_.empty()) return Invalid("a lane without sources must be given logits, got row counts");
  if (!plan && ring_.tokens.row_bytes == 0)
    return Invalid("plan must be given to a lane without hidden_size, got none");
  ASSIGN_OR_RETURN(expected_, layout_.SourcesOf(rows, rings_));
  ASSIGN_OR_RETURN(const Naming naming,
                   NamingOf(name, plan ? layout_.layer(*plan) : kAnyLayer, end_->device()));
  const Request request = Layout::MergedRequest(plan.value_or(0), expected_);
  block_size_ = {};
  if (block_size) {
    if (!plan) return Invalid("block_size must not be given without a plan, got %d", *block_size);
    RETURN_IF_ERROR(layout_.CheckBlockSize(*plan, *block_size));
    block_size_ = {1, kernels::Narrow(*block_size)};
    RETURN_IF_ERROR(layout_.FrameOf(request, block_size_).status());
  }
  request_ = plan ? std::optional(request) : std::nullopt;
  RETURN_IF_ERROR(end_->DoInOrder(ExpectCall{StepChannel(), naming, plan.has_value(), request,
                                             block_size_, expected_.count, expected_.rows},
                                  stream));
  held.get_deleter().after = Exclusive::kInStep;
  return absl::OkStatus();
}

absl::StatusOr<Route::Outputs> Owner::FinishMerged(Stream stream) {
  MergeCall call = {.lane = StepChannel(), .gathering = {expected_}};
  const Frame* frame = nullptr;
  Route::Outputs outputs;
  uncounted_.reset();
  if (request_) {
    ASSIGN_OR_RETURN(frame, layout_.FrameOf(*request_, block_size_));
    call.gathering = layout_.GatheringOf(*request_, *frame, expected_);
    call.gathering.inputs_on_gpu = memory_->terms.inputs_on_gpu != 0;
    call.output_bytes = frame->output_bytes;
    outputs = frame->call.out;
    if (channel_.routes_in_line)
      uncounted_.emplace(static_cast<uint32_t>(request_->plan), outputs.ids);
  }
  if (ring_.tokens.row_bytes != 0) {
    call.gathering.tokens = {ring_.tokens, channel_.outputs + layout_.output_bytes()};
    outputs.hidden_states =
        kernels::DenseAt(TensorOf(memory_->terms.shape.tokens, expected_.total_rows),
                         call.gathering.tokens.to, end_->device());
    outputs.hidden_states.owner = outputs_.data;
    unreplied_ = expected_;
  }
  RETURN_IF_ERROR(end_->InOrder(stream, [&] {
    RETURN_IF_ERROR(end_->Do(call, stream));
    return frame != nullptr ? RunUnlessServed(*frame, stream) : absl::OkStatus();
  }));
  return outputs;
}

absl::Status Owner::Reply(const Tensor& output, Stream stream) {
  ASSIGN_OR_RETURN(const Held held, exclusive_.Enter());
  if (ring_.tokens.row_bytes == 0)
    return Invalid("a lane must have a hidden_size to reply, got one without");
  if (!unreplied_)
    return absl::FailedPreconditionError("a lane has no step to reply to: wait for one first");
  ASSIGN_OR_RETURN(const Rows rows,
                   InputChecker{end_->device()}.CheckTokens(
                       "output", output, memory_->terms.shape.tokens, unreplied_->total_rows));
  RETURN_IF_ERROR(end_->InOrder(stream, [&] {
    RETURN_IF_ERROR(end_->Do(ReplyCall{channel_.state, rows, ring_.reply, *unreplied_}, stream));
    // Only now, when no source waits for it.
    return uncounted_ ? AddToLedger(uncounted_->first, uncounted_->second, stream)
                      : absl::OkStatus();
  }));
  unreplied_.reset();
  return absl::OkStatus();
}

absl::Status Owner::AddToLedger(uint32_t plan, const Tensor& ids, Stream stream) const {
  const int64_t start = layout_.ledger_start(plan);
  CountCall call = {.state = channel_.state,
                    .ids = kernels::IntegersOf(ids),
                    .routes = kernels::Narrow(ids.size()),
                    .experts = kernels::Narrow(layout_.ledger_start(plan + 1) - start),
                    .totals = totals_.as<Counter>() + start};
  if (call.routes > CountCall::kMostRoutesWhenShowing) {
    RETURN_IF_ERROR(end_->Do(call, stream));
    call.routes = 0;
  }
  call.shown = LedgerOf(channel_.mailbox) + start;
  return end_->Do(call, stream);
}

absl::Status Owner::Count(uint32_t plan, Tensor ids, Stream stream) {
  ASSIGN_OR_RETURN(const Held held, exclusive_.Enter());
  kernels::Checker check(kernels::Checker::Tables::kTrust);
  check.Matrix("ids", ids, kernels::kIdTypes, "[tokens, topk]");
  check.That(ids.device == end_->device(), "ids must be on the lane's device (%s), got %s",
             end_->device().ToString(), ids.device.ToString());
  RETURN_IF_ERROR(check.status());
  RETURN_IF_ERROR(kernels::CheckTensor({"ids", kernels::Role::kInput, &ids}));
  if (!check.Routes(ids.rows(), ids.columns())) return check.status();
  return end_->InOrder(stream, [&] { return AddToLedger(plan, ids, stream); });
}

}  // namespace moeroute::lane
