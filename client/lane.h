// Remote routing through shared memory, without an RPC. See docs/lanes.md.
#pragma once

#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include <memory>
#include <string>
#include <vector>

#include "client/router.h"

namespace moeroute {

// What a step gives when the server does not answer it in time.
enum class OnTimeout : int32_t {
  kLocal,    // The same routes, computed here.
  kInvalid,  // Those of no live rows: ids -1, weights 0.
};

struct LaneOptions {
  int64_t max_tokens = 0;
  Device device;
  absl::Duration timeout = absl::Milliseconds(5);
  OnTimeout on_timeout = OnTimeout::kLocal;
};

// The counts are of steps that have finished.
struct LaneStats {
  uint64_t served = 0;
  uint64_t fallbacks = 0;  // Steps that `on_timeout` decided.
  uint64_t refused = 0;    // Those of them that the server answered with an error.
  Device server_device;    // What serves the lane: the lane's own GPU, or the CPU.
  std::string why_cpu;     // For a lane on a GPU that the CPU serves.
};

// One step at a time, from one thread at a time. On a GPU, Submit() and Wait() only queue kernels,
// and can be captured into a graph; keep the lane for as long as that graph.
class Lane {
 public:
  // `router` is connected over a Unix socket, and made the plans.
  static absl::StatusOr<Lane> Open(const Router& router, const std::vector<Plan<Route>>& plans,
                                   const LaneOptions& options);

  // Logits that are written here, in stream order before Submit(), are not copied within the
  // device.
  absl::StatusOr<Tensor> Logits(const Plan<Route>& plan, int64_t rows) const;

  // `inputs` has the logits and perhaps live_rows, is_padding and input_ids, on the lane's device.
  // Its parameters are not read: they are the plan's.
  absl::Status Submit(const Plan<Route>& plan, const Route& inputs, Stream stream = nullptr) const;
  // The outputs are the lane's own, and valid until its next Wait().
  absl::StatusOr<Route::Outputs> Wait(Stream stream = nullptr) const;
  // Both.
  absl::StatusOr<Route::Outputs> Run(const Plan<Route>& plan, const Route& inputs,
                                     Stream stream = nullptr) const;

  // From any thread, at any time.
  LaneStats stats() const;

 private:
  struct Parts;
  explicit Lane(std::shared_ptr<Parts> parts) : parts_(std::move(parts)) {}

  std::shared_ptr<Parts> parts_;
};

}  // namespace moeroute
