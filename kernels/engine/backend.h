#pragma once

#include <absl/container/flat_hash_map.h>
#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>

#include <mutex>

#include "kernels/engine/operator.h"
#include "kernels/pipeline.h"

namespace moeroute::kernels {

// Gives a GPU's memory for work that is queued on the call's stream before the result is dropped.
using ScratchLender = absl::FunctionRef<absl::StatusOr<std::shared_ptr<void>>(size_t bytes)>;

// Changes what a call was lowered to.
using PipelineEdit = void (*)(Pipeline&);

struct RunOptions {
  Stream stream = nullptr;
  std::optional<ScratchLender> lend;  // By default a GPU's back end has memory of its own.
  PipelineEdit edit = nullptr;
  LaneControls lane;
};

// A device's way of running calls. There is one for each, for the life of the process. Thread-safe.
class Backend {
 public:
  // The first call for a GPU loads every kernel onto it.
  static absl::StatusOr<Backend*> For(Device device);

  // For tests that inject faults, before any call. `backend` is never freed.
  static void ReplaceCpu(Backend* backend);

  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend() = default;

  // Runs a call that PrepareCall() has accepted. On a GPU, OK means queued, unless some tensor is
  // in host memory: then the call is complete.
  virtual absl::Status Run(Operator& op, const RunOptions& options) = 0;
  // Runs what PipelineOf() gave. On a GPU, OK means queued.
  virtual absl::Status Launch(const Pipeline& pipeline, const RunOptions& options) = 0;

  // A copy of a host tensor on this device. Waits for no caller's stream, so it works under
  // capture.
  virtual absl::StatusOr<Tensor> Upload(const Tensor& from) = 0;

  // Lowers a call whose tensors are all on this device, and makes the tables that it needs.
  absl::StatusOr<Pipeline> PipelineOf(const Operator& op, PipelineEdit edit);

 protected:
  Backend() = default;

 private:
  std::mutex mutex_;
  absl::flat_hash_map<int32_t, Tensor> shuffles_;  // By expert count.
};

// Checks a call, gives it the outputs that it lacks, and runs it. After an invalid call nothing has
// been written.
absl::Status Run(Operator& op, const CallOptions& options,
                 std::optional<ScratchLender> lend = std::nullopt, PipelineEdit edit = nullptr);

}  // namespace moeroute::kernels
