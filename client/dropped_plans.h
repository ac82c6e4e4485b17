#pragma once

#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

#include "transport/link.h"

namespace moeroute::client {

// Releases a session's plans on a thread of its own, so that dropping one never waits. Thread-safe.
class DroppedPlans {
 public:
  explicit DroppedPlans(transport::Link& link) : link_(link) {}

  void Add(uint64_t plan_id);
  // Returns once the server has released those added so far, so that their quota is free.
  absl::Status Await();

 private:
  void Work(const std::stop_token& stop);

  transport::Link& link_;
  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::vector<uint64_t> waiting_;
  uint64_t added_ = 0;
  uint64_t released_ = 0;
  std::jthread thread_;  // Started by the first.
};

}  // namespace moeroute::client
