#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "kernels/pipeline.h"
#include "lane/client/call_kernels.h"
#include "lane/client/stream_order.h"
#include "lane/protocol/failures.h"
#include "memory/reaper.h"
#include "memory/region.h"

namespace moeroute::lane {

// The device on which an owner or a source performs its calls: the calling thread, or a GPU.
class Endpoint {
 public:
  static absl::StatusOr<std::unique_ptr<Endpoint>> Open(Device device);
  Endpoint(const Endpoint&) = delete;
  // Waits for its own calls, and for nothing else on the GPU.
  ~Endpoint();

  Device device() const { return device_; }
  kernels::Queue queue(Stream stream) const { return {gpu_, stream}; }

  // For as long as this lives, and its calls that were not captured run.
  void Keep(std::shared_ptr<void> memory) { kept_->push_back(std::move(memory)); }
  // Where the device sees a region, which is kept.
  template <class T>
  absl::StatusOr<T*> AddressOf(const memory::Region& region) {
    ASSIGN_OR_RETURN(const memory::Region seen, Reach(region));
    return seen.as<T>();
  }
  // On a GPU it is kept.
  absl::StatusOr<memory::Region> Allocate(int64_t bytes, bool zeros = true);
  // A call's temporary memory. The engine's would tie a CUDA user object to a graph. Such a graph's
  // launch waits once about 56 are queued, and locks an embedded server out while it does.
  absl::StatusOr<std::shared_ptr<void>> Scratch(size_t bytes);

  // Runs `calls`, which perform calls on `stream`, after the earlier ones.
  absl::Status InOrder(Stream stream, absl::FunctionRef<absl::Status()> calls);
  template <class Call>
  absl::Status Do(const Call& call, Stream stream) const {
    if (device_.is_cuda()) return kernels::Launched(LaunchCall(call, queue(stream)));
    HostTeam team;
    Perform(call, team);
    return absl::OkStatus();
  }
  template <class Call>
  absl::Status DoInOrder(const Call& call, Stream stream) {
    return InOrder(stream, [&] { return Do(call, stream); });
  }
  // Waits for `stream`, and for its calls that were not captured.
  absl::Status Drain(Stream stream) const;

  // Whether a graph has captured any of its calls.
  bool captured() const { return order_ && order_->captured(); }

  // Where its calls record their failures.
  Failures* failures() const { return failures_on_device_; }
  // An error for those since the last one, unless `stream` is being captured.
  absl::Status TakeFailures(Stream stream);
  // The same after Drain().
  absl::Status Check(Stream stream);

 private:
  explicit Endpoint(Device device) : device_(device) {}

  absl::StatusOr<memory::Region> Reach(const memory::Region& region);

  Device device_;
  kernels::GpuInfo gpu_;
  std::shared_ptr<std::vector<std::shared_ptr<void>>> kept_ =
      std::make_shared<std::vector<std::shared_ptr<void>>>();
  std::shared_ptr<void> held_;  // On a GPU the same, to be freed later.
  memory::Region scratch_;
  std::optional<StreamOrder> order_;
  const Failures* failures_ = nullptr;
  Failures* failures_on_device_ = nullptr;
  uint64_t failures_taken_ = 0;
};

// GPU memory is freed on the reaper's thread, since that waits for the whole device. CUDA launches
// nothing of this process meanwhile, so a kernel that waits for a later one would time out. A new
// lane therefore lets the frees of old ones finish first.
inline void AwaitFrees() { memory::ClientsReaper().Await(); }

}  // namespace moeroute::lane
