#include "lane/client/registration.h"

#include <algorithm>

#include "kernels/interruption.h"
#include "kernels/status.h"
#include "lane/client/server_choice.h"

namespace moeroute::lane {
namespace {

constexpr std::chrono::milliseconds kCheckInterval(50);

}  // namespace

absl::Status Registration::Start(std::unique_ptr<transport::Link> link) {
  const std::lock_guard lock(mutex_);
  RETURN_IF_ERROR(RegisterOver(std::move(link)));
  keeper_ = std::jthread([this](const std::stop_token& stop) { Keep(stop); });
  return absl::OkStatus();
}

absl::Status Registration::OfferSources(v1::OpenLaneRequest& request) {
  const SharedMemory& memory = *details_.memory;
  for (const SharedMemory::Source& source : memory.sources) {
    v1::OpenLaneRequest::Source& offer = *request.add_sources();
    offer.set_ticket(source.ticket);
    ASSIGN_OR_RETURN(const uint64_t ring, link_->SendDescriptor(source.ring.descriptor));
    offer.set_descriptor_id(ring);
    if (!source.gpu_ring.descriptor.valid()) continue;
    ASSIGN_OR_RETURN(const uint64_t gpu_ring, link_->SendDescriptor(source.gpu_ring.descriptor));
    offer.set_gpu_descriptor_id(gpu_ring);
  }
  if (memory.spec.inputs_on_gpu) request.set_gpu_ring_bytes(memory.spec.gpu_ring_bytes);
  if (memory.lifeline == nullptr) return absl::OkStatus();
  ASSIGN_OR_RETURN(const uint64_t lifeline, link_->SendDescriptor(memory.lifeline->for_sources()));
  request.set_lifeline_descriptor_id(lifeline);
  return absl::OkStatus();
}

absl::Status Registration::RegisterOver(std::unique_ptr<transport::Link> link) {
  link_ = std::move(link);
  const uint64_t missed_before = missed_updates_;
  const SharedMemory& memory = *details_.memory;
  v1::OpenLaneRequest request;
  request.set_session_token(link_->token());
  ASSIGN_OR_RETURN(const uint64_t mailbox,
                   link_->Register(memory.mailbox.descriptor, memory.mailbox.region.size));
  ASSIGN_OR_RETURN(const uint64_t data, RegisterData(memory.data, memory.server, *link_));
  request.set_mailbox_buffer_id(mailbox);
  request.set_data_buffer_id(data);
  request.set_device_uuid(memory.server.uuid);
  request.set_model(details_.model);
  RETURN_IF_ERROR(OfferSources(request));
  plan_ids_.clear();
  for (const std::shared_ptr<kernels::Plan>& plan : details_.plans) {
    ASSIGN_OR_RETURN(plan_ids_.emplace_back(), link_->CreatePlan(plan->Prototype()));
    request.add_plan_ids(plan_ids_.back());
  }
  request.set_max_tokens(details_.options.max_tokens);
  request.set_timeout_us(absl::ToInt64Microseconds(details_.options.timeout));
  RETURN_IF_ERROR(link_->Call(&transport::Stub::OpenLane, request).status());
  const std::lock_guard lock(pause_mutex_);
  registered_ = missed_updates_ == missed_before;
  Pause(!registered_);
  return absl::OkStatus();
}

absl::Status Registration::Updated(const kernels::Plan& plan) {
  // The keeper may be held up by a stalled server, and an update must not be.
  std::unique_lock lock(mutex_, std::defer_lock);
  const bool reachable = details_.memory->header().paused.Load() == 0 &&
                         lock.try_lock_for(kCheckInterval) && registered_;
  absl::Status told = reachable ? absl::OkStatus() : absl::UnavailableError("not registered");
  for (size_t i = 0; told.ok() && i < details_.plans.size(); ++i) {
    if (details_.plans[i].get() == &plan)
      told = link_->UpdatePlan(plan_ids_[i], details_.plans[i]->Constants());
  }
  if (told.ok()) return told;
  const std::lock_guard pausing(pause_mutex_);
  ++missed_updates_;
  Pause(true);
  std::this_thread::sleep_for(std::chrono::nanoseconds(2 * kResidentLifeNs));
  return told;
}

void Registration::Keep(const std::stop_token& stop) {
  const auto stopped = [&] { return stop.stop_requested(); };
  const kernels::Interruption on_stop(stopped);
  std::condition_variable_any never;
  std::unique_lock lock(mutex_);
  while (!never.wait_for(lock, stop, kCheckInterval, stopped)) {
    registered_ = registered_ && link_->Usable() && details_.memory->header().paused.Load() == 0;
    if (registered_) continue;
    // Two servers must never write the answer slot, so the last one has to let go first.
    if (link_ != nullptr && !link_->HangUp(absl::ZeroDuration())) continue;
    link_ = nullptr;
    auto link = std::make_unique<transport::Link>(details_.address, details_.rpc_timeout);
    if (link->Open().ok()) RegisterOver(std::move(link)).IgnoreError();
  }
}

}  // namespace moeroute::lane
