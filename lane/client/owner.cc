#include "lane/client/owner.h"

#include "kernels/engine/call.h"
#include "kernels/engine/tensor_memory.h"

#include "lane/protocol/count_call.h"

namespace moeroute::lane {

using Held = Exclusive::Held;

namespace {

absl::Status RefuseLogits() {
  return Invalid("a merged lane must be given its sources' row counts, got logits");
}

}  // namespace

absl::Status Owner::Attach(Setup& setup) {
  const LaneOptions& options = setup.options;
  const Device device = options.device;
  memory_ = std::move(setup.memory);
  layout_ = std::move(setup.layout);
  ASSIGN_OR_RETURN(endpoint_, Endpoint::Open(device));
  for (const std::shared_ptr<kernels::Plan>& plan : layout_.plans()) {
    RETURN_IF_ERROR(plan->LoadOnto(device));
    endpoint_->Keep(plan);
  }

  const memory::Region& data = memory_->data.region;
  ASSIGN_OR_RETURN(char* const start, endpoint_->AddressOf<char>(data));
  ASSIGN_OR_RETURN(Mailbox* const mailbox, endpoint_->AddressOf<Mailbox>(memory_->mailbox.region));
  ASSIGN_OR_RETURN(const memory::Region state, endpoint_->Allocate(sizeof(OwnerState)));
  endpoint_->Keep(state.data);
  const bool server_is_near = data.device.is_cuda() && !memory_->server.on_peer;
  channel_ = {.state = state.as<OwnerState>(),
              .failures = endpoint_->failures(),
              .mailbox = mailbox,
              .header = reinterpret_cast<DataHeader*>(start),
              .slot = start + layout_.outputs_offset(),
              .timeout_ns = absl::ToInt64Nanoseconds(options.timeout),
              .to_server = server_is_near ? Reach::kThisGpu : Reach::kEverybody,
              .header_on_gpu = data.device.is_cuda(),
              .falls_back_to_no_rows = options.on_timeout == OnTimeout::kInvalid,
              .routes_in_line = RoutesInLine(options)};
  ASSIGN_OR_RETURN(totals_, endpoint_->Allocate(layout_.ledger_bytes()));
  ASSIGN_OR_RETURN(counts_, CountReader::Open(*endpoint_, &channel_.state->counts));

  // A late server may still be gathering into a merged lane's shared inputs.
  if (data.device == device && layout_.sources() == 0) {
    inputs_.data = {data.data, start + Layout::kInputsOffset};
  } else {
    ASSIGN_OR_RETURN(inputs_, endpoint_->Allocate(layout_.input_bytes()));
    servers_inputs_ = start + Layout::kInputsOffset;
  }
  return PlaceOutputs();
}

absl::Status Owner::PlaceOutputs() {
  const int64_t token_bytes = layout_.max_tokens() * memory_->spec.shape.tokens.row_bytes();
  ASSIGN_OR_RETURN(outputs_, endpoint_->Allocate(layout_.output_bytes() + token_bytes));
  channel_.outputs = outputs_.as<char>();
  layout_.Place(inputs_.as<char>(), channel_.outputs, endpoint_->device(),
                std::make_shared<std::array<std::shared_ptr<void>, 2>>(
                    std::array{inputs_.data, outputs_.data}),
                token_bytes != 0 ? channel_.outputs + layout_.output_bytes() : nullptr);
  return absl::OkStatus();
}

absl::Status Owner::PlaceOutputsForThisThread() {
  const std::thread::id thread = std::this_thread::get_id();
  if (!endpoint_->device().is_cuda() && outputs_thread_ != thread &&
      outputs_thread_ != std::thread::id())
    RETURN_IF_ERROR(PlaceOutputs());
  outputs_thread_ = thread;
  return absl::OkStatus();
}

absl::StatusOr<Tensor> Owner::Logits(uint32_t /*plan*/, int64_t /*rows*/) { return RefuseLogits(); }

absl::Status Owner::Submit(uint32_t /*plan*/, const Route& /*inputs*/, Stream /*stream*/) {
  return RefuseLogits();
}

absl::StatusOr<Route::Outputs> Owner::Run(uint32_t /*plan*/, const Route& /*inputs*/,
                                          Stream /*stream*/) {
  return RefuseLogits();
}

absl::Status Owner::Expect(std::optional<uint32_t> /*plan*/, std::span<const int64_t> /*rows*/,
                           const StepName& /*name*/, Stream /*stream*/,
                           std::optional<int64_t> /*block_size*/) {
  return Invalid("a lane without sources must be given logits, got row counts");
}

absl::Status Owner::Reply(const Tensor& /*output*/, Stream /*stream*/, bool /*latest*/) {
  return Invalid("a lane must have a hidden_size to reply, got one without");
}

absl::StatusOr<Held> Owner::BeginStep(Stream stream) {
  ASSIGN_OR_RETURN(Held held, exclusive_.Enter(Exclusive::kIdle));
  RETURN_IF_ERROR(endpoint_->TakeFailures(stream));
  return held;
}

Channel Owner::ChannelFor(std::optional<uint32_t> plan) const {
  Channel channel = channel_;
  channel.withholds =
      plan && layout_.plans()[*plan]->has_gate() && !memory_->ServesGates(endpoint_->device());
  return channel;
}

absl::StatusOr<Route::Outputs> Owner::Wait(Stream stream) {
  ASSIGN_OR_RETURN(Held held, exclusive_.Enter(Exclusive::kInStep));
  RETURN_IF_ERROR(PlaceOutputsForThisThread());
  held.get_deleter().after = Exclusive::kIdle;
  absl::StatusOr<Route::Outputs> outputs = Finish(stream);
  RETURN_IF_ERROR(endpoint_->TakeFailures(stream));
  return outputs;
}

absl::Status Owner::RunUnlessServed(const Frame& frame, const int32_t* live_rows,
                                    Stream stream) const {
  const int32_t& runs_here = channel_.state->runs_here;
  if (!endpoint_->device().is_cuda())
    return runs_here != 0 ? frame.Run({.lane = {.live_rows = live_rows}}) : absl::OkStatus();
  const auto lend = [&](size_t bytes) { return endpoint_->Scratch(bytes); };
  return frame.Run({.stream = stream, .lend = lend, .lane = {&runs_here, live_rows}});
}

absl::Status Owner::Check(Stream stream) {
  ASSIGN_OR_RETURN(const Held held, exclusive_.Enter());
  return endpoint_->Check(stream);
}

absl::Status Owner::NoteUpdate() {
  const std::lock_guard lock(updates_mutex_);
  Word<uint64_t>& word = channel_.state->updates;
  ++updates_;
  if (endpoint_->device().is_cuda())
    return kernels::WriteBytes(&updates_, sizeof(updates_), &word, endpoint_->device());
  word.Put(updates_);
  return absl::OkStatus();
}

absl::Status Owner::AddToLedger(uint32_t plan, const Tensor& ids, Stream stream,
                                bool only_if_missing) const {
  const int64_t start = layout_.ledger_start(plan);
  CountCall call = {.state = channel_.state,
                    .ids = kernels::IntegersOf(ids),
                    .routes = kernels::Narrow(ids.size()),
                    .experts = kernels::Narrow(layout_.ledger_start(plan + 1) - start),
                    .totals = totals_.as<Counter>() + start,
                    .only_if_missing = only_if_missing};
  if (call.routes > CountCall::kMostRoutesWhenShowing) {
    RETURN_IF_ERROR(endpoint_->Do(call, stream));
    call.routes = 0;
  }
  call.shown = LedgerOf(channel_.mailbox) + start;
  return endpoint_->Do(call, stream);
}

absl::Status Owner::Count(uint32_t plan, Tensor ids, Stream stream) {
  ASSIGN_OR_RETURN(const Held held, exclusive_.Enter());
  RETURN_IF_ERROR(endpoint_->TakeFailures(stream));
  kernels::Checker check(kernels::Checker::Tables::kTrust);
  check.Matrix("ids", ids, kernels::kIdTypes, "[tokens, topk]");
  check.That(ids.device == endpoint_->device(), "ids must be on the lane's device (%s), got %s",
             endpoint_->device().ToString(), ids.device.ToString());
  RETURN_IF_ERROR(check.status());
  RETURN_IF_ERROR(kernels::CheckTensor({"ids", kernels::Role::kInput, &ids}));
  if (!check.Routes(ids.rows(), ids.columns())) return check.status();
  return endpoint_->InOrder(stream, [&] { return AddToLedger(plan, ids, stream); });
}

}  // namespace moeroute::lane
