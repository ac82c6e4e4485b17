#pragma once

#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "server/served_lane.h"

namespace moeroute::server {

// Serves every lane in turn, on one thread. It spins while traffic is recent. A graph's replay
// cannot wake it, so otherwise it naps for at most a quarter of the shortest time-out; without
// lanes it sleeps.
class LanePoller {
 public:
  LanePoller();

  // Serves `lane` for as long as the result is held. Must outlive that.
  std::shared_ptr<ServedLane> Serve(std::shared_ptr<ServedLane> lane);

 private:
  void Work(const std::stop_token& stop);

  std::mutex mutex_;
  std::condition_variable_any wake_;
  std::vector<std::shared_ptr<ServedLane>> lanes_;
  std::atomic<bool> changed_ = false;
  std::jthread thread_;
};

}  // namespace moeroute::server
