// Joins the public calls to lane/client, and a router's server to its lanes.
#include "client/lane.h"

#include <algorithm>

#include "client/closable.h"
#include "client/remote.h"
#include "lane/client/exchange.h"
#include "lane/client/plain_lane.h"
#include "lane/client/registration.h"
#include "lane/client/server_choice.h"
#include "lane/client/source.h"

namespace moeroute {
namespace {

// Refuses a router that is local, or connected over TCP.
absl::StatusOr<const client::RemoteRouter*> RemoteOf(const client::RouterRunner& router) {
  const auto* remote = dynamic_cast<const client::RemoteRouter*>(&router);
  if (remote != nullptr) RETURN_IF_ERROR(remote->CheckOpen());
  if (remote != nullptr && remote->address().is_unix()) return remote;
  return Invalid("a lane's router must be connected over a Unix socket, got %s",
                 remote == nullptr ? "a local one" : remote->address().ToString());
}

absl::StatusOr<std::unique_ptr<lane::Owner>> OpenOwner(lane::Owner::Setup setup) {
  using lane::Owner;
  if (setup.options.hidden_size != 0) return Owner::Open<lane::Exchange>(std::move(setup));
  if (setup.options.sources != 0) return Owner::Open<lane::MergedLane>(std::move(setup));
  return Owner::Open<lane::PlainLane>(std::move(setup));
}

absl::StatusOr<lane::RingHandles> Redeem(const client::RouterRunner& router,
                                         std::string_view ticket) {
  using transport::Offered;
  const transport::Deadline deadline;
  ASSIGN_OR_RETURN(const client::RemoteRouter* const remote, RemoteOf(router));
  RETURN_IF_ERROR(transport::CheckTicket(ticket));
  transport::Link link(remote->address(), remote->options().timeout);
  RETURN_IF_ERROR(link.Open());
  lane::RingHandles handles;
  ASSIGN_OR_RETURN(handles.ring, link.Redeem(ticket, Offered::kRing));
  ASSIGN_OR_RETURN(const lane::RingSpec spec, lane::Membership::SpecIn(handles.ring));
  if (spec.gpu_ring_bytes != 0) {
    ASSIGN_OR_RETURN(handles.gpu_ring, link.Redeem(ticket, Offered::kGpuRing));
  }
  if (spec.shape.tokens.dtype != DType::kNone) {
    ASSIGN_OR_RETURN(handles.lifeline, link.Redeem(ticket, Offered::kLifeline));
  }
  return handles;
}

}  // namespace

struct Lane::Parts {
  absl::StatusOr<uint32_t> PlaceOf(const Plan<Route>& plan) const {
    const auto found = std::ranges::find(plans, plan.runner_);
    if (found != plans.end()) return found - plans.begin();
    return Invalid("plan must be one that the lane was opened with, got another");
  }

  absl::Status CheckSource(int64_t source) const {
    if (source >= 0 && source < std::ssize(memory->sources)) return absl::OkStatus();
    return Invalid("source must be at least 0 and below the lane's sources (%d), got %d",
                   memory->sources.size(), source);
  }

  bool captured() const { return owner->captured(); }

  std::vector<std::shared_ptr<client::PlanRunner>> plans;
  std::shared_ptr<const lane::SharedMemory> memory;
  std::shared_ptr<lane::Registration> registration;
  std::shared_ptr<client::PlanRunner::Watcher> on_update;
  std::shared_ptr<lane::Owner> owner;  // It goes first, so its last steps are still served.
};

absl::StatusOr<Lane> Lane::Open(const Router& router, const std::vector<Plan<Route>>& plans,
                                const LaneOptions& options) {
  const transport::Deadline deadline;
  ASSIGN_OR_RETURN(const client::RemoteRouter* const remote, RemoteOf(*router.runner_));
  auto parts = std::make_unique<Parts>();
  lane::Layout::Plans kept;
  for (const Plan<Route>& plan : plans) {
    parts->plans.push_back(plan.runner_);
    kept.push_back(plan.runner_->plan());
  }
  ASSIGN_OR_RETURN(lane::Layout layout,
                   lane::Layout::Create(kept, options.max_tokens, options.sources));
  RETURN_IF_ERROR(lane::CheckOptions(layout, options));

  auto link = std::make_unique<transport::Link>(remote->address(), remote->options().timeout);
  RETURN_IF_ERROR(link->Open());
  ASSIGN_OR_RETURN(parts->memory,
                   lane::CreateSharedMemory(layout, options, remote->options().device_uuid, *link));
  ASSIGN_OR_RETURN(parts->owner, OpenOwner({std::move(layout), options, parts->memory}));
  parts->registration = std::make_shared<lane::Registration>(
      lane::Registration::Details{remote->address(), remote->options().timeout, parts->memory, kept,
                                  options, remote->options().model});
  parts->on_update = std::make_shared<client::PlanRunner::Watcher>(
      [registration = parts->registration,
       weak = std::weak_ptr(parts->owner)](const kernels::Plan& plan) {
        absl::Status told = registration->Updated(plan);
        if (const auto owner = weak.lock()) RETURN_IF_ERROR(owner->NoteUpdate());
        return told;
      });
  for (const std::shared_ptr<client::PlanRunner>& plan : parts->plans)
    plan->Watch(parts->on_update);
  RETURN_IF_ERROR(parts->registration->Start(std::move(link)));
  return Lane(std::move(parts));
}

Lane::Lane(std::unique_ptr<Parts> parts)
    : parts_(std::make_shared<client::Closable<Parts>>(std::move(parts))) {}

absl::StatusOr<Tensor> Lane::Logits(const Plan<Route>& plan, int64_t rows) const {
  ASSIGN_OR_RETURN(const auto parts, parts_->Get());
  ASSIGN_OR_RETURN(const uint32_t place, parts->PlaceOf(plan));
  return parts->owner->Logits(place, rows);
}

absl::Status Lane::Submit(const Plan<Route>& plan, const Route& inputs, Stream stream) const {
  ASSIGN_OR_RETURN(const auto parts, parts_->Get());
  ASSIGN_OR_RETURN(const uint32_t place, parts->PlaceOf(plan));
  return parts->owner->Submit(place, inputs, stream);
}

absl::Status Lane::Expect(const std::optional<Plan<Route>>& plan, std::span<const int64_t> rows,
                          const StepName& name, Stream stream,
                          std::optional<int64_t> block_size) const {
  ASSIGN_OR_RETURN(const auto parts, parts_->Get());
  std::optional<uint32_t> place;
  if (plan) {
    ASSIGN_OR_RETURN(place, parts->PlaceOf(*plan));
  }
  return parts->owner->Expect(place, rows, name, stream, block_size);
}

absl::StatusOr<Route::Outputs> Lane::Wait(Stream stream) const {
  ASSIGN_OR_RETURN(const auto parts, parts_->Get());
  return parts->owner->Wait(stream);
}

absl::StatusOr<Route::Outputs> Lane::Run(const Plan<Route>& plan, const Route& inputs,
                                         Stream stream) const {
  ASSIGN_OR_RETURN(const auto parts, parts_->Get());
  ASSIGN_OR_RETURN(const uint32_t place, parts->PlaceOf(plan));
  return parts->owner->Run(place, inputs, stream);
}

absl::Status Lane::Reply(const Tensor& output, Stream stream, bool latest) const {
  ASSIGN_OR_RETURN(const auto parts, parts_->Get());
  return parts->owner->Reply(output, stream, latest);
}

absl::Status Lane::Count(const Plan<Route>& plan, const Tensor& ids, Stream stream) const {
  ASSIGN_OR_RETURN(const auto parts, parts_->Get());
  ASSIGN_OR_RETURN(const uint32_t place, parts->PlaceOf(plan));
  return parts->owner->Count(place, ids, stream);
}

absl::StatusOr<std::string> Lane::Ticket(int64_t source) const {
  ASSIGN_OR_RETURN(const auto parts, parts_->Get());
  RETURN_IF_ERROR(parts->CheckSource(source));
  return parts->memory->sources[source].ticket;
}

absl::Status Lane::Check(Stream stream) const {
  ASSIGN_OR_RETURN(const auto parts, parts_->Get());
  return parts->owner->Check(stream);
}

absl::Status Lane::GiveUp(std::optional<int64_t> source) const {
  const auto parts = parts_->Get();
  if (!parts.ok()) return absl::OkStatus();  // It waits for nobody.
  if (source) RETURN_IF_ERROR((*parts)->CheckSource(*source));
  (*parts)->owner->GiveUp(source);
  return absl::OkStatus();
}

LaneStats Lane::stats() const {
  const auto parts = parts_->Get();
  return parts.ok() ? (*parts)->owner->stats() : LaneStats();
}

void Lane::Close() const { parts_->Close(); }

LaneSource::LaneSource(std::unique_ptr<lane::Source> source)
    : source_(std::make_shared<client::Closable<lane::Source>>(std::move(source))) {}

absl::StatusOr<LaneSource> LaneSource::Join(const Router& router, std::string_view ticket) {
  ASSIGN_OR_RETURN(lane::RingHandles handles, Redeem(*router.runner_, ticket));
  ASSIGN_OR_RETURN(std::unique_ptr<lane::Source> source, lane::Source::Open(std::move(handles)));
  return LaneSource(std::move(source));
}

absl::Status LaneSource::Submit(const Route& inputs, const Tensor& hidden_states,
                                const StepName& name, Stream stream) const {
  ASSIGN_OR_RETURN(const auto source, source_->Get());
  if (!hidden_states.given()) return source->Submit(inputs, name, stream);
  if (inputs.hidden_states.given())
    return Invalid("hidden_states must be given once, got them in `inputs` too");
  Route all = inputs;
  all.hidden_states = hidden_states;
  return source->Submit(all, name, stream);
}

absl::Status LaneSource::Receive(const Tensor& output, Stream stream, bool latest) const {
  ASSIGN_OR_RETURN(const auto source, source_->Get());
  return source->Receive(output, stream, latest);
}

absl::Status LaneSource::Check(Stream stream) const {
  ASSIGN_OR_RETURN(const auto source, source_->Get());
  return source->Check(stream);
}

absl::Status LaneSource::Rejoin(const Router& router, std::string_view ticket,
                                Stream stream) const {
  ASSIGN_OR_RETURN(const auto source, source_->Get());
  ASSIGN_OR_RETURN(lane::RingHandles handles, Redeem(*router.runner_, ticket));
  return source->Rejoin(std::move(handles), stream);
}

void LaneSource::GiveUp() const {
  if (const auto source = source_->Get(); source.ok()) (*source)->GiveUp();
}

SourceStats LaneSource::stats() const {
  const auto source = source_->Get();
  return source.ok() ? (*source)->stats() : SourceStats();
}

void LaneSource::Close() const { source_->Close(); }

}  // namespace moeroute
