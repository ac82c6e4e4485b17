#include "lane/client/source.h"

#include "kernels/engine/call.h"
#include "kernels/engine/tensor_memory.h"

#include "lane/client/slowness.h"
#include "lane/protocol/inputs.h"
#include "memory/host.h"

namespace moeroute::lane {

using Held = Exclusive::Held;

absl::StatusOr<std::unique_ptr<Source>> Source::Open(RingHandles handles) {
  std::unique_ptr<Source> source(new Source);
  ASSIGN_OR_RETURN(source->membership_, Membership::Open(std::move(handles)));
  ASSIGN_OR_RETURN(const memory::Shareable signals, memory::CreateHost(sizeof(Signals)));
  source->signals_ = signals.region;
  source->membership_->WatchOwner(*signals.region.as<Signals>());
  return source;
}

absl::Status Source::Attach(Side& side) {
  const Device device = side.endpoint->device();
  std::vector<memory::Region> rings;
  SourceState state;
  ASSIGN_OR_RETURN(state.attachment, membership_->AttachTo(device, rings));
  state.attachment.signals = side.signals;
  state.attachment.failures = side.endpoint->failures();
  RETURN_IF_ERROR(kernels::WriteBytes(&state, sizeof(state), side.state, device));
  side.rings->swap(rings);
  if (device.is_cuda()) AwaitFrees();
  return absl::OkStatus();
}

absl::StatusOr<Source::Side*> Source::SideFor(Device device) {
  Side& side = device.is_cuda() ? on_gpu_ : on_host_;
  // An exchange keeps to one device, where its replies come.
  const Side& first =
      side.endpoint == nullptr && is_exchange() ? (device.is_cuda() ? on_host_ : on_gpu_) : side;
  if (first.endpoint != nullptr && first.endpoint->device() != device) {
    return Invalid("%s must be on the source's %s (%s), got %s",
                   is_exchange() ? "hidden_states" : "logits", is_exchange() ? "device" : "GPU",
                   first.endpoint->device().ToString(), device.ToString());
  }
  if (side.endpoint != nullptr) return &side;
  Side fresh = {std::make_shared<std::vector<memory::Region>>()};
  ASSIGN_OR_RETURN(fresh.endpoint, Endpoint::Open(device));
  ASSIGN_OR_RETURN(const memory::Region state, fresh.endpoint->Allocate(sizeof(SourceState)));
  fresh.state = state.as<SourceState>();
  fresh.endpoint->Keep(state.data);
  fresh.endpoint->Keep(fresh.rings);
  ASSIGN_OR_RETURN(fresh.signals, fresh.endpoint->AddressOf<Signals>(signals_));
  RETURN_IF_ERROR(Attach(fresh));
  return &(side = std::move(fresh));
}

absl::StatusOr<SendCall> Source::Prepare(const kernels::FieldList& fields,
                                         const Tensor& hidden_states, const StepName& name,
                                         Device device) const {
  const RingSpec& spec = membership_->spec();
  const RingLayout& ring = membership_->layout();
  const InputChecker checker = {device, spec.shape.max_rows, is_exchange()};
  RETURN_IF_ERROR(CheckParameters(fields, nullptr));
  SendCall call;
  std::optional<int64_t> rows;
  if (is_exchange()) {
    RETURN_IF_ERROR(checker.CheckRows("hidden_states", rows.emplace(hidden_states.rows())));
    ASSIGN_OR_RETURN(call.tokens.from,
                     checker.CheckTokens("hidden_states", hidden_states, spec.shape.tokens, *rows));
    call.tokens.to = ring.tokens;
  } else if (hidden_states.given() &&
             spec.shape.inputs[HiddenStatesNumber()].dtype == DType::kNone) {
    return Invalid(
        "hidden_states must not be given to a lane without hidden_size or a gate, got %s",
        hidden_states.ToString());
  }
  ASSIGN_OR_RETURN(const GivenInputs given, checker.Check(fields, spec.shape.inputs, rows));
  call.rows = given.rows;
  call.live_rows = given.live_rows;
  call.given = given.bits;
  for (int number = 0; number < kMaxInputs; ++number) {
    if ((given.bits >> number & 1) != 0 && number != spec.shape.tokens_input)
      call.inputs[call.input_count++] = {given.arrays[number], ring.inputs[number]};
  }
  ASSIGN_OR_RETURN(call.step_name, CheckName(name, spec.only_layer, device));
  return call;
}

absl::Status Source::Submit(const Route& inputs, const StepName& name, Stream stream) {
  const Tensor& hidden_states = inputs.hidden_states;
  ASSIGN_OR_RETURN(const Held held, exclusive_.Enter());
  const kernels::FieldList fields = FieldsOf(inputs);
  const auto* const first = std::ranges::find_if(fields, [](const kernels::Field& field) {
    return IsRowInput(field) && field.tensor().given();
  });
  const Device device = hidden_states.given() || first == fields.end() ? hidden_states.device
                                                                       : first->tensor().device;
  ASSIGN_OR_RETURN(SendCall call, Prepare(fields, hidden_states, name, device));
  RETURN_IF_ERROR(membership_->CheckHeld());
  ASSIGN_OR_RETURN(const Side* const side, SideFor(device));
  RETURN_IF_ERROR(side->endpoint->TakeFailures(stream));
  call.state = side->state;
  const auto send = [&] { return side->endpoint->DoInOrder(call, stream); };
  RETURN_IF_ERROR(device.is_cuda() ? send() : membership_->AsWriter(send));
  submitted_rows_ = call.rows;
  received_ = false;
  return absl::OkStatus();
}

absl::Status Source::Receive(const Tensor& output, Stream stream, bool latest) {
  ASSIGN_OR_RETURN(const Held held, exclusive_.Enter());
  if (!is_exchange()) return Invalid("a lane must have a hidden_size to receive, got one without");
  // On a GPU the last receive may have been refused after it had returned.
  if (!submitted_rows_ || (received_ && !latest))
    return absl::FailedPreconditionError("a source has no step to receive: submit one first");
  const Side& side = ReceivingSide();
  Tensor checked = output;
  RETURN_IF_ERROR(InputChecker{side.endpoint->device()}
                      .Check({"output", kernels::Role::kOutput, &checked},
                             membership_->spec().shape.tokens, *submitted_rows_)
                      .status());
  const ReceiveCall call = {side.state,
                            membership_->layout().reply,
                            *submitted_rows_,
                            output.as<char>(),
                            static_cast<int32_t>(membership_->spec().sources),
                            latest};
  RETURN_IF_ERROR(side.endpoint->DoInOrder(call, stream));
  received_ = true;
  // A process that froze while it copied may have been replaced, and read its successor's reply.
  absl::Status status = membership_->CheckHeld();
  status.Update(side.endpoint->TakeFailures(stream));
  return status;
}

absl::Status Source::Check(Stream stream) {
  ASSIGN_OR_RETURN(const Held held, exclusive_.Enter());
  const Side& side = ReceivingSide();
  return side.endpoint != nullptr ? side.endpoint->Check(stream) : absl::OkStatus();
}

absl::Status Source::Rejoin(RingHandles handles, Stream stream) {
  ASSIGN_OR_RETURN(const Held held, exclusive_.Enter());
  ASSIGN_OR_RETURN(std::unique_ptr<Membership> fresh, Membership::Open(std::move(handles)));
  const auto describe = [](const RingSpec& spec) {
    std::string text = absl::StrCat("layer ", spec.only_layer);
    for (const ArrayShape& array : spec.shape.inputs) {
      if (array.dtype != DType::kNone)
        absl::StrAppend(&text, ", ", TensorOf(array, spec.shape.max_rows).ToString());
    }
    return absl::StrCat(text, ", hidden_states ",
                        TensorOf(spec.shape.tokens, spec.shape.max_rows).ToString());
  };
  const RingSpec& spec = membership_->spec();
  if (fresh->spec().shape != spec.shape || fresh->spec().only_layer != spec.only_layer) {
    return Invalid("ticket must be of a lane like the last (%s), got one of %s", describe(spec),
                   describe(fresh->spec()));
  }
  if (on_gpu_.endpoint != nullptr) {
    RETURN_IF_ERROR(kernels::RefuseCapture(on_gpu_.endpoint->device(), stream, "rejoining"));
    RETURN_IF_ERROR(on_gpu_.endpoint->Drain(stream));
  }
  {
    const std::lock_guard lock(membership_mutex_);
    membership_ = std::move(fresh);
  }
  membership_->WatchOwner(*signals_.as<Signals>());
  submitted_rows_.reset();
  for (Side* const side : {&on_host_, &on_gpu_}) {
    if (side->endpoint != nullptr) RETURN_IF_ERROR(Attach(*side));
  }
  return absl::OkStatus();
}

SourceStats Source::stats() const {
  const std::lock_guard lock(membership_mutex_);
  const Ring& ring = membership_->ring();
  const Signals& signals = *signals_.as<Signals>();
  const std::string_view why = Explain(membership_->slowness());
  return {ring.late.Load(), ring.overflowed.Load(), signals.unanswered.Load(),
          signals.owner_gone.Load() != 0, why.empty() ? "" : absl::StrCat("this source ", why)};
}

}  // namespace moeroute::lane
