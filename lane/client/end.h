#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "lane/client/call_kernels.h"
#include "lane/client/stream_order.h"
#include "memory/region.h"

namespace moeroute::lane {

// The device on which an owner or a source performs its calls: the calling thread, or a GPU.
class End {
 public:
  static absl::StatusOr<std::unique_ptr<End>> Open(Device device);
  End(const End&) = delete;
  // Waits for its own calls, and for nothing else on the GPU.
  ~End();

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
    if (device_.is_cuda()) return Launched(LaunchCall(call, queue(stream)));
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

  static absl::Status Launched(cudaError_t error) {
    return kernels::CudaStatus(error, "launching a lane's kernel");
  }

 private:
  explicit End(Device device) : device_(device) {}

  absl::StatusOr<memory::Region> Reach(const memory::Region& region);

  Device device_;
  kernels::GpuInfo gpu_;
  std::shared_ptr<std::vector<std::shared_ptr<void>>> kept_ =
      std::make_shared<std::vector<std::shared_ptr<void>>>();
  std::shared_ptr<void> held_;  // On a GPU the same, to be freed later.
  memory::Region scratch_;
  std::optional<StreamOrder> order_;
};

// The same object. Where the result goes, its GPU memory is freed on another thread, since that
// waits for the whole device.
std::shared_ptr<void> FreedLater(std::shared_ptr<void> object);
// CUDA launches nothing of this process during such a wait, so a kernel that waits for a later one
// would time out. A new lane therefore lets the frees of old ones finish first.
void AwaitFrees();

}  // namespace moeroute::lane
