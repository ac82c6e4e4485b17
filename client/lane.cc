// Joins the public calls to lane/client, and a router's server to its lanes.
#include "client/lane.h"

#include <algorithm>

#include "client/remote.h"
#include "lane/client/owner.h"
#include "lane/client/placement.h"
#include "lane/client/registration.h"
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

// A forked child has none of the object's threads, and must leave it alone.
template <class T>
std::shared_ptr<T> OfThisProcess(std::unique_ptr<T> object) {
  return {object.release(), [](const T* ended) {
            if (transport::RefuseIfForked().ok()) delete ended;
          }};
}

absl::StatusOr<lane::Offer> Redeem(const client::RouterRunner& router, std::string_view ticket) {
  using transport::Offered;
  const transport::Patience patience;
  ASSIGN_OR_RETURN(const client::RemoteRouter* const remote, RemoteOf(router));
  RETURN_IF_ERROR(transport::CheckTicket(ticket));
  transport::Link link(remote->address(), remote->options().timeout);
  RETURN_IF_ERROR(link.Open());
  lane::Offer offer;
  ASSIGN_OR_RETURN(offer.ring, link.Redeem(ticket, Offered::kRing));
  ASSIGN_OR_RETURN(const lane::Terms terms, lane::Membership::TermsIn(offer.ring));
  if (terms.gpu_ring_bytes != 0) {
    ASSIGN_OR_RETURN(offer.gpu_ring, link.Redeem(ticket, Offered::kGpuRing));
  }
  if (terms.shape.tokens.dtype != DType::kNone) {
    ASSIGN_OR_RETURN(offer.lifeline, link.Redeem(ticket, Offered::kLifeline));
  }
  return offer;
}

}  // namespace

struct Lane::Parts {
  absl::StatusOr<uint32_t> PlaceOf(const Plan<Route>& plan) const {
    const auto found = std::ranges::find(plans, plan.runner_);
    if (found != plans.end()) return found - plans.begin();
    return Invalid("plan must be one that the lane was opened with, got another");
  }

  std::vector<std::shared_ptr<client::PlanRunner>> plans;
  std::shared_ptr<const lane::SharedMemory> memory;
  std::shared_ptr<lane::Registration> registration;
  std::shared_ptr<client::PlanRunner::Watcher> on_update;
  std::unique_ptr<lane::Owner> owner;  // It goes first, so its last steps are still served.
};

absl::StatusOr<Lane> Lane::Open(const Router& router, const std::vector<Plan<Route>>& plans,
                                const LaneOptions& options) {
  const transport::Patience patience;
  ASSIGN_OR_RETURN(const client::RemoteRouter* const remote, RemoteOf(*router.runner_));
  const std::shared_ptr<Parts> parts = OfThisProcess(std::make_unique<Parts>());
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
                   lane::PlaceLane(layout, options, remote->options().device_uuid, *link));
  ASSIGN_OR_RETURN(parts->owner, lane::Owner::Open(std::move(layout), options, parts->memory));
  parts->registration = std::make_shared<lane::Registration>(lane::Registration::Details{
      remote->address(), remote->options().timeout, parts->memory, kept, options});
  parts->on_update = std::make_shared<client::PlanRunner::Watcher>(
      std::bind_front(&lane::Registration::Updated, parts->registration));
  for (const std::shared_ptr<client::PlanRunner>& plan : parts->plans)
    plan->Watch(parts->on_update);
  RETURN_IF_ERROR(parts->registration->Start(std::move(link)));
  return Lane(parts);
}

absl::StatusOr<Tensor> Lane::Logits(const Plan<Route>& plan, int64_t rows) const {
  ASSIGN_OR_RETURN(const uint32_t place, parts_->PlaceOf(plan));
  return parts_->owner->Logits(place, rows);
}

absl::Status Lane::Submit(const Plan<Route>& plan, const Route& inputs, Stream stream) const {
  ASSIGN_OR_RETURN(const uint32_t place, parts_->PlaceOf(plan));
  return parts_->owner->Submit(place, inputs, stream);
}

absl::Status Lane::Expect(const Plan<Route>& plan, std::span<const int64_t> rows,
                          Stream stream) const {
  return Expect(plan, rows, StepName(), stream);
}

absl::Status Lane::Expect(const std::optional<Plan<Route>>& plan, std::span<const int64_t> rows,
                          const StepName& name, Stream stream,
                          std::optional<int64_t> block_size) const {
  std::optional<uint32_t> place;
  if (plan) {
    ASSIGN_OR_RETURN(place, parts_->PlaceOf(*plan));
  }
  return parts_->owner->Expect(place, rows, name, stream, block_size);
}

absl::StatusOr<Route::Outputs> Lane::Wait(Stream stream) const {
  return parts_->owner->Wait(stream);
}

absl::StatusOr<Route::Outputs> Lane::Run(const Plan<Route>& plan, const Route& inputs,
                                         Stream stream) const {
  ASSIGN_OR_RETURN(const uint32_t place, parts_->PlaceOf(plan));
  return parts_->owner->Run(place, inputs, stream);
}

absl::Status Lane::Reply(const Tensor& output, Stream stream) const {
  return parts_->owner->Reply(output, stream);
}

absl::Status Lane::Count(const Plan<Route>& plan, const Tensor& ids, Stream stream) const {
  ASSIGN_OR_RETURN(const uint32_t place, parts_->PlaceOf(plan));
  return parts_->owner->Count(place, ids, stream);
}

absl::StatusOr<std::string> Lane::Ticket(int64_t source) const {
  const auto& sources = parts_->memory->sources;
  if (source >= 0 && source < std::ssize(sources)) return sources[source].ticket;
  return Invalid("source must be at least 0 and below the lane's sources (%d), got %d",
                 sources.size(), source);
}

void Lane::GiveUp() const { parts_->owner->GiveUp(); }

LaneStats Lane::stats() const { return parts_->owner->stats(); }

absl::StatusOr<LaneSource> LaneSource::Join(const Router& router, std::string_view ticket) {
  ASSIGN_OR_RETURN(lane::Offer offer, Redeem(*router.runner_, ticket));
  ASSIGN_OR_RETURN(std::unique_ptr<lane::Source> source, lane::Source::Open(std::move(offer)));
  return LaneSource(OfThisProcess(std::move(source)));
}

absl::Status LaneSource::Submit(const Route& inputs, Stream stream) const {
  return source_->Submit(inputs, {}, stream);
}

absl::Status LaneSource::Submit(const Route& inputs, const Tensor& hidden_states,
                                const StepName& name, Stream stream) const {
  if (!hidden_states.given()) return source_->Submit(inputs, name, stream);
  if (inputs.hidden_states.given())
    return Invalid("hidden_states must be given once, got them in `inputs` too");
  Route all = inputs;
  all.hidden_states = hidden_states;
  return source_->Submit(all, name, stream);
}

absl::Status LaneSource::Receive(const Tensor& output, Stream stream) const {
  return source_->Receive(output, stream);
}

absl::Status LaneSource::Rejoin(const Router& router, std::string_view ticket,
                                Stream stream) const {
  ASSIGN_OR_RETURN(lane::Offer offer, Redeem(*router.runner_, ticket));
  return source_->Rejoin(std::move(offer), stream);
}

SourceStats LaneSource::stats() const { return source_->stats(); }

}  // namespace moeroute
