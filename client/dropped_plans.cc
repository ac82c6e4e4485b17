#include "client/dropped_plans.h"

#include "kernels/interruption.h"

namespace moeroute::client {
namespace {

constexpr std::chrono::milliseconds kBetweenTries(10);  // While the server is too busy.

}  // namespace

void DroppedPlans::Add(uint64_t plan_id) {
  const std::lock_guard lock(mutex_);
  waiting_.push_back(plan_id);
  ++added_;
  changed_.notify_all();
  if (!thread_.joinable())
    thread_ = std::jthread([this](const std::stop_token& stop) { Work(stop); });
}

absl::Status DroppedPlans::Await() {
  std::unique_lock lock(mutex_);
  const uint64_t wanted = added_;
  lock.unlock();
  return link_.Await([&](absl::Duration slice) {
    std::unique_lock waiting(mutex_);
    return changed_.wait_for(waiting, absl::ToChronoNanoseconds(slice),
                             [&] { return released_ >= wanted; });
  });
}

void DroppedPlans::Work(const std::stop_token& stop) {
  const auto stopped = [&] { return stop.stop_requested(); };
  const kernels::Interruption on_stop(stopped);
  v1::ReleasePlanRequest request;
  request.set_session_token(link_.token());
  std::unique_lock lock(mutex_);
  while (changed_.wait(lock, stop, [this] { return !waiting_.empty(); })) {
    const std::vector<uint64_t> batch = std::exchange(waiting_, {});
    lock.unlock();
    for (const uint64_t plan_id : batch) {
      request.set_plan_id(plan_id);
      // Otherwise the session is ending, and takes its plans along.
      while (!stopped() && link_.Usable() &&
             absl::IsResourceExhausted(link_.Call(&transport::Stub::ReleasePlan, request).status()))
        std::this_thread::sleep_for(kBetweenTries);
    }
    lock.lock();
    released_ += batch.size();
    changed_.notify_all();
  }
}

}  // namespace moeroute::client
