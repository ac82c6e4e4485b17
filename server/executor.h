#pragma once

#include <absl/status/statusor.h>

#include <atomic>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "kernels/cuda/gpu.h"
#include "kernels/engine/plan.h"

namespace moeroute::server {

// A device that runs calls. A GPU has one non-blocking stream, which waits for no client. The CPU
// runs a call on the thread that brought it.
struct Executor {
  // Runs a call, through `plan` if that is not null, and waits for it. Thread-safe.
  absl::Status Run(kernels::Operator& op, kernels::Plan* plan, CallOptions options) const;

  // The stream. A resident kernel leaves it, and stays away for as long as the result is held.
  std::shared_ptr<CUstream_st> Borrow() const;

  std::string name;
  std::string uuid;
  Device device;
  kernels::GpuInfo gpu;
  std::shared_ptr<CUstream_st> stream;
  bool resident = false;  // It may have a resident kernel.
  // On a GPU, RPCs take turns: so at most one is ahead of a lane's step, and the others can be
  // dropped.
  std::unique_ptr<std::timed_mutex> turn = std::make_unique<std::timed_mutex>();
  std::unique_ptr<std::atomic<int>> borrowers = std::make_unique<std::atomic<int>>();
};

class Executors {
 public:
  // Names are "cpu", "cpu:N", "cuda:N" or a GPU's UUID. None means every GPU, or else the CPU.
  static absl::StatusOr<Executors> Open(std::vector<std::string> names, bool resident);

  // `field` is what the request calls the UUID.
  absl::StatusOr<const Executor*> Named(std::string_view field, std::string_view uuid) const;
  // The GPU that holds the call's tensors, else the device that it asks for, else the first.
  absl::StatusOr<const Executor*> For(kernels::Operator& op, std::string_view asked_uuid) const;

  const std::vector<Executor>& all() const { return all_; }

 private:
  std::vector<Executor> all_;
};

}  // namespace moeroute::server
