#include "client/router.h"
#include "kernels/status.h"

namespace moeroute::client {

void PlanRunner::Watch(Watcher watcher) {
  const std::lock_guard lock(watchers_mutex_);
  watchers_.push_back(std::move(watcher));
}

absl::Status PlanRunner::UpdateAndTell(kernels::Operator changes, Stream stream) {
  const std::lock_guard lock(watchers_mutex_);
  RETURN_IF_ERROR(Update(std::move(changes), stream));
  std::erase_if(watchers_, [this](const Watcher& watcher) { return !watcher(*plan()); });
  return absl::OkStatus();
}

}  // namespace moeroute::client
