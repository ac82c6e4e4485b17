#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "lane/client/shared_memory.h"
#include "transport/link.h"

namespace moeroute::lane {

// Keeps a lane known to whichever server is at an address, in a session of its own. Its thread
// makes no CUDA call, so it works while a stream waits or is being captured.
class Registration {
 public:
  struct Details {
    transport::Address address;
    absl::Duration rpc_timeout;
    std::shared_ptr<const SharedMemory> memory;
    Layout::Plans plans;
    LaneOptions options;
    std::string model;
  };

  explicit Registration(Details details) : details_(std::move(details)) {}

  // Registers over `link`, which is open. It reads the plans, so Updated() must be called for every
  // update from before this on.
  absl::Status Start(std::unique_ptr<transport::Link> link);

  // Tells the server of a plan's new constants. If it cannot, the server routes nothing more until
  // the lane has been registered again; an error only says why.
  absl::Status Updated(const kernels::Plan& plan);

 private:
  // Under mutex_.
  absl::Status OfferSources(v1::OpenLaneRequest& request);
  absl::Status RegisterOver(std::unique_ptr<transport::Link> link);
  void Keep(const std::stop_token& stop);
  void Pause(bool paused) const { details_.memory->header().paused.Put(paused ? 1 : 0); }

  const Details details_;
  std::timed_mutex mutex_;
  std::unique_ptr<transport::Link> link_;  // Null once the last server has let go.
  bool registered_ = false;
  std::vector<uint64_t> plan_ids_;
  std::mutex pause_mutex_;
  std::atomic<uint64_t> missed_updates_ = 0;  // Changed under pause_mutex_.
  std::jthread keeper_;
};

}  // namespace moeroute::lane
