#include "server/lanes.h"

#include <algorithm>

#include "kernels/status.h"
#include "memory/cuda_vmm.h"
#include "memory/host.h"

namespace moeroute::server {
namespace {

class LaneMetrics : public lane::Observer {
 public:
  LaneMetrics(Metrics& metrics, std::shared_ptr<Traffic> traffic)
      : metrics_(metrics), traffic_(std::move(traffic)) {}

  void Answered(std::chrono::nanoseconds time, bool refused) override {
    traffic_->Add(time);
    metrics_.lane_steps.Increment();
    if (refused) metrics_.lane_refusals.Increment();
  }
  void AnsweredByResident(uint64_t steps) override {
    traffic_->calls += steps;
    metrics_.lane_steps.Increment(static_cast<double>(steps));
  }
  void FellBack(uint64_t steps) override {
    traffic_->fallbacks += steps;
    metrics_.lane_fallbacks.Increment(static_cast<double>(steps));
  }

 private:
  Metrics& metrics_;
  std::shared_ptr<Traffic> traffic_;
};

// Null for an id of 0.
absl::StatusOr<std::shared_ptr<memory::Descriptor>> TakeIfGiven(Session& session, uint64_t id) {
  return id != 0 ? session.descriptors.Remove(id) : nullptr;
}

int64_t RingBytes(const lane::Layout& layout) {
  return lane::RingLayout(layout.ring_shape()).servers_bytes;
}

}  // namespace

absl::Status Lanes::Start() {
  for (const Executor& executor : executors_.all()) {
    const bool is_gpu = executor.device.is_cuda();
    auto& poller = is_gpu ? on_gpus_[&executor] : on_cpu_.emplace_back();
    ASSIGN_OR_RETURN(poller, lane::Poller::Start(is_gpu ? &executor : nullptr));
  }
  if (on_cpu_.empty()) {
    ASSIGN_OR_RETURN(on_cpu_.emplace_back(), lane::Poller::Start(nullptr));
  }
  return absl::OkStatus();
}

lane::Poller& Lanes::PollerFor(const lane::ServingDevice* gpu) {
  if (gpu != nullptr) return *on_gpus_.at(gpu);
  return **std::ranges::min_element(on_cpu_, {}, &lane::Poller::size);
}

absl::Status Lanes::AddSources(Session& session, const v1::OpenLaneRequest& request,
                               lane::ServedLane::Details& details) {
  const int64_t bytes = RingBytes(details.layout);
  Tickets::Descriptors offered;
  ASSIGN_OR_RETURN(offered.lifeline, TakeIfGiven(session, request.lifeline_descriptor_id()));
  for (const v1::OpenLaneRequest::Source& source : request.sources()) {
    ASSIGN_OR_RETURN(offered.ring, session.descriptors.Remove(source.descriptor_id()));
    ASSIGN_OR_RETURN(offered.gpu_ring, TakeIfGiven(session, source.gpu_descriptor_id()));
    ASSIGN_OR_RETURN(details.rings.emplace_back(), memory::ImportHost(*offered.ring, bytes));
    RETURN_IF_ERROR(sessions_.admission().TakePages(offered.ring->get(), bytes));
    ASSIGN_OR_RETURN(details.held.emplace_back(),
                     sessions_.tickets().Offer(source.ticket(), offered));
    if (request.gpu_ring_bytes() == 0) continue;
    if (details.gpu == nullptr || offered.gpu_ring == nullptr) {
      return Invalid("gpu_ring_bytes must be 0 without a GPU or a gpu_descriptor_id, got %d",
                     request.gpu_ring_bytes());
    }
    ASSIGN_OR_RETURN(details.gpu_rings.emplace_back(),
                     memory::ImportVmm(*offered.gpu_ring, request.gpu_ring_bytes(),
                                       details.gpu->device, details.data_on_peer));
    RETURN_IF_ERROR(details.gpu_rings.back().Slice("a ring on a GPU", 0, bytes).status());
  }
  return absl::OkStatus();
}

absl::Status Lanes::Open(Session& session, const v1::OpenLaneRequest& request) {
  lane::ServedLane::Details details = {
      .observer = std::make_shared<LaneMetrics>(metrics_, session.traffic),
      .timeout = absl::Microseconds(request.timeout_us())};
  RETURN_IF_ERROR(lane::CheckTimeout("timeout", details.timeout, lane::kMaxTimeout));
  if (!request.device_uuid().empty()) {
    ASSIGN_OR_RETURN(details.gpu, executors_.Named("device_uuid", request.device_uuid()));
    if (!details.gpu->device.is_cuda()) details.gpu = nullptr;
  }
  ASSIGN_OR_RETURN(const auto mailbox,
                   session.buffers.Find(request.mailbox_buffer_id(), "mailbox"));
  ASSIGN_OR_RETURN(const auto data, session.buffers.Find(request.data_buffer_id(), "data"));
  // The session ends only once its buffers have gone, so these keep them and not just their memory.
  details.mailbox = mailbox->region;
  details.mailbox.data = {mailbox, mailbox->region.data.get()};
  details.data = data->region;
  details.data.data = {data, data->region.data.get()};
  details.data_on_peer = data->on_peer;
  if (request.plan_ids_size() > lane::kMaxPlans) {
    return Invalid("plan_ids must have at most %d plans, got %d", lane::kMaxPlans,
                   request.plan_ids_size());
  }
  RETURN_IF_ERROR(Load::CheckModel("model", request.model()));
  lane::Layout::Plans plans;
  for (const uint64_t id : request.plan_ids()) {
    ASSIGN_OR_RETURN(plans.emplace_back(), session.plans.Find(id));
  }
  ASSIGN_OR_RETURN(details.layout,
                   lane::Layout::Create(plans, request.max_tokens(), request.sources_size()));
  const int64_t ring_bytes = RingBytes(details.layout) * request.sources_size();
  const auto open = [&]() -> absl::StatusOr<std::shared_ptr<lane::ServedLane>> {
    RETURN_IF_ERROR(AddSources(session, request, details));
    lane::Poller& poller = PollerFor(details.gpu);
    // Making a table of counters on a GPU must not wait for a resident kernel.
    const auto borrowed = details.gpu != nullptr ? details.gpu->Borrow() : nullptr;
    const Device device = details.gpu != nullptr ? details.gpu->device : Device::Cpu();
    std::vector<std::shared_ptr<Load::Counter>> counters;
    for (const std::shared_ptr<kernels::Plan>& plan : plans) {
      counters.push_back(
          metrics_.load.ForLane(request.model(), *plan, std::ssize(counters), device));
      details.tallies.push_back(Load::TallyOf(counters.back()));
    }
    ASSIGN_OR_RETURN(auto lane, lane::ServedLane::Open(std::move(details)));
    for (size_t place = 0; place < plans.size(); ++place) {
      if (counters[place] != nullptr) metrics_.load.Follow(*counters[place], lane->Ledger(place));
      lane->Hold(std::move(counters[place]));
    }
    return poller.Serve(sessions_.reaper().Adopt(std::move(lane)));
  };
  return session.lanes.Add(ring_bytes, open).status();
}

}  // namespace moeroute::server
