#pragma once

#include <absl/container/flat_hash_map.h>

#include <memory>
#include <mutex>
#include <optional>
#include <shared_mutex>

#include "kernels/engine/backend.h"

namespace moeroute::kernels {

// What a plan keeps of a call that is repeated.
struct LoweredCall {
  std::optional<int64_t> block_size;  // In place of the plan's, from the first run on.

  uint64_t version = 0;
  Backend* backend = nullptr;
  Pipeline pipeline;
};

// An operator whose parameters and constants are checked once and kept. Thread-safe.
class Plan {
 public:
  // `prototype` is a valid call; its inputs may have no rows. Its constants are copied. Of its
  // inputs only the dtypes and column counts are kept.
  static absl::StatusOr<std::shared_ptr<Plan>> Create(Operator prototype, Stream stream,
                                                      PipelineEdit edit = nullptr);
  // What that would keep.
  static int64_t ConstantBytes(Operator prototype);

  // Completes `call` with the plan's parameters, and its constants in host memory. The call either
  // leaves all parameters at their defaults or repeats the plan's, and has no constants.
  absl::Status Bind(Operator& call);

  // Binds and runs, and says on which device. With `wait`, no update on another stream can come
  // while the call is queued.
  absl::StatusOr<Device> Run(Operator& call, const CallOptions& options, bool wait = false);

  // Runs a call that has all its tensors, on one device. It is checked and lowered into `lowered`
  // only the first time, and after an update.
  absl::Status Repeat(const Route& call, LoweredCall& lowered, const RunOptions& options);
  // The same without running it, for a GPU: there the constants keep their addresses, so the
  // pipeline outlasts updates.
  absl::Status Lower(const Route& call, LoweredCall& lowered);

  // Does now the loading and copying that the first call on a GPU would.
  absl::Status LoadOnto(Device device);

  // Replaces the constants that `changes` has by others of the same dtype and shape, or a placement
  // by any. On each GPU that is one copy, in the order of its stream, to the same addresses: so a
  // captured graph sees the new values, and no step on that stream sees a mixture. GPUs that
  // `streams` lacks use `stream`.
  using Streams = absl::flat_hash_map<int, Stream>;  // By ordinal.
  absl::Status Update(Operator changes, Stream stream, const Streams& streams = {});

  bool has_gate() const { return has_gate_; }
  // With inputs of no rows, and constants in host memory.
  Operator Prototype();
  // The same without its inputs, as Update() takes it.
  Operator Constants();

 private:
  Plan(Operator prototype, PipelineEdit edit);

  absl::Status CheckParameters(Operator& call);
  absl::Status BindLocked(Operator& call);
  absl::Status LowerLocked(const Route& call, LoweredCall& lowered);
  // Gives a bound call its outputs, and points it at the constants on its device.
  absl::StatusOr<Device> Prepare(Operator& call, const CallOptions& options);
  // Swaps the constants of a bound call for their copies on `gpu`.
  absl::Status UseCopies(Device gpu, Operator& call);

  std::shared_mutex mutex_;  // Runs share it; an update does not.
  Operator prototype_;
  const bool has_gate_;
  const PipelineEdit edit_;
  uint64_t version_ = 1;  // Of its constants.
  std::mutex copies_mutex_;
  absl::flat_hash_map<int, Tensor> copies_;  // By GPU: all the constants, one after another.
};

}  // namespace moeroute::kernels
