#include "client/router.h"
#include "kernels/status.h"
#include "transport/deadline.h"

namespace moeroute::client {

void PlanRunner::Watch(std::weak_ptr<Watcher> watcher) {
  const std::lock_guard lock(watchers_mutex_);
  std::erase_if(watchers_, [](const auto& each) { return each.expired(); });
  watchers_.push_back(std::move(watcher));
}

absl::Status PlanRunner::UpdateAndTell(kernels::Operator changes, Stream stream) {
  const transport::Deadline deadline;
  absl::Status updated = Update(std::move(changes), stream);
  if (!updated.ok() && !absl::IsDeadlineExceeded(updated)) return updated;
  std::unique_lock lock(watchers_mutex_);
  const std::vector<std::weak_ptr<Watcher>> watchers = watchers_;
  lock.unlock();
  absl::Status late = updated;
  for (const std::weak_ptr<Watcher>& watcher : watchers) {
    const std::shared_ptr<Watcher> alive = watcher.lock();
    const absl::Status told = alive != nullptr ? (*alive)(*plan()) : absl::OkStatus();
    if (absl::IsDeadlineExceeded(told)) late.Update(told);
  }
  return Prefixed("the plan is updated, and the server will be told once it answers: ", late);
}

}  // namespace moeroute::client
