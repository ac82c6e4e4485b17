#include "lane/server/poller.h"

#include <algorithm>

#include "kernels/cuda/runtime.h"
#include "lane/server/logger.h"

namespace moeroute::lane {
namespace {

using Clock = std::chrono::steady_clock;

// Longer than the gap between two steps of a busy engine.
constexpr std::chrono::milliseconds kSpinTime(100);
// Bounds the delay of the first step after a pause, however long a lane would wait.
constexpr absl::Duration kLongestNap = absl::Microseconds(1250);
constexpr int kRoundsBetweenYields = 256;

}  // namespace

absl::StatusOr<std::unique_ptr<Poller>> Poller::Start(const ServingDevice* gpu) {
  std::unique_ptr<Resident> resident;
  if (gpu != nullptr && gpu->resident) {
    ASSIGN_OR_RETURN(resident, Resident::Open(*gpu));
  }
  return std::unique_ptr<Poller>(new Poller(gpu, std::move(resident)));
}

Poller::Poller(const ServingDevice* gpu, std::unique_ptr<Resident> resident)
    : gpu_(gpu),
      resident_(std::move(resident)),
      thread_([this](const std::stop_token& stop) { Work(stop); }) {}

std::shared_ptr<ServedLane> Poller::Serve(std::shared_ptr<ServedLane> lane) {
  const auto change = [this](const auto& how) {
    const std::lock_guard lock(mutex_);
    how();
    changed_ = true;
    wake_.notify_one();
  };
  change([&] { lanes_.push_back(lane); });
  return {lane.get(),
          [this, change, lane](ServedLane*) { change([&] { std::erase(lanes_, lane); }); }};
}

size_t Poller::size() {
  const std::lock_guard lock(mutex_);
  return lanes_.size();
}

bool Poller::PollEach(const Resident::Lanes& lanes) {
  bool traffic = false;
  for (const std::shared_ptr<ServedLane>& lane : lanes) {
    const ServedLane::News news = lane->Poll();
    traffic |= news.request || news.served;
    if (resident_ != nullptr) resident_->Note(*lane, news);
  }
  if (gpu_ != nullptr) SendAnswers(lanes);
  if (resident_ != nullptr) resident_->Tend(lanes);
  return traffic;
}

void Poller::SendAnswers(const Resident::Lanes& lanes) {
  for (const std::shared_ptr<ServedLane>& lane : lanes) outbox_.Add(lane->unsent());
  const absl::Status status = outbox_.Send([this](std::span<const Delivery> deliveries) {
    return kernels::OnDevice(gpu_->device, [&] {
      return kernels::CudaStatus(LaunchDeliveries(deliveries, gpu_->queue()), "answering lanes");
    });
  });
  if (!std::exchange(launches_fail_, !status.ok()) && !status.ok())
    Logger().warn("{}; trying again", status.message());
}

void Poller::Work(const std::stop_token& stop) {
  std::vector<std::shared_ptr<ServedLane>> lanes;
  absl::Duration nap = absl::Hours(1);
  for (Clock::time_point last_traffic; !stop.stop_requested();) {
    if (changed_) {
      const std::lock_guard lock(mutex_);
      changed_ = false;
      lanes = lanes_;
      nap = lanes.empty() ? absl::Hours(1) : kLongestNap;
      for (const auto& lane : lanes) nap = std::min(nap, lane->timeout() / 2);
    }
    const bool spinning = !lanes.empty() && Clock::now() - last_traffic < kSpinTime;
    bool traffic = false;
    for (int round = 0; round < (spinning ? kRoundsBetweenYields : 1); ++round) {
      traffic |= PollEach(lanes);
      __builtin_ia32_pause();
    }
    if (traffic) last_traffic = Clock::now();
    if (traffic || spinning || (resident_ != nullptr && resident_->running())) {
      std::this_thread::yield();  // A client may be waiting for this core.
    } else {
      std::unique_lock lock(mutex_);
      wake_.wait_for(lock, stop, absl::ToChronoMicroseconds(nap),
                     [this] { return changed_.load(); });
    }
  }
}

}  // namespace moeroute::lane
