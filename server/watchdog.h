#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>

#include "server/executor.h"

namespace moeroute::server {

// Runs a real route on each device, and checks it.
absl::Status ProbeDevices(const Executors& executors);

// Does that every few seconds, and at once when it is alerted, on a thread of its own.
class Watchdog {
 public:
  Watchdog(const Executors& executors, std::function<void(const absl::Status&)> report);

  // After a call has failed inside a device.
  void Alert();

 private:
  std::mutex mutex_;
  std::condition_variable_any wake_;
  bool alerted_ = false;
  std::jthread thread_;
};

}  // namespace moeroute::server
