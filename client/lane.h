// Remote routing through shared memory, without an RPC. See docs/lanes.md.
#pragma once

#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include <memory>
#include <span>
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
  int64_t max_tokens = 0;  // Of a step, or of each source in it.
  Device device;
  absl::Duration timeout = absl::Milliseconds(5);
  OnTimeout on_timeout = OnTimeout::kLocal;
  int64_t sources = 0;  // Not 0 for a merged lane.
  // Reach a GPU server through pinned host memory, even where it could map this GPU's.
  bool pinned = false;
};

// The counts are of steps that have finished.
struct LaneStats {
  uint64_t served = 0;
  uint64_t resident = 0;                 // Those of them that a resident kernel served.
  uint64_t fallbacks = 0;                // Steps that were not served.
  uint64_t refused = 0;                  // Those of them that the server answered with an error.
  std::string server_device;             // "cpu", or "cuda:N" as the server numbers it.
  std::string why_cpu;                   // For a lane on a GPU that the CPU serves.
  std::vector<int64_t> missing_sources;  // Late, dead or amiss in the last step.
  std::vector<uint64_t> missed_steps;    // By source.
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
  // For a merged lane, in place of Submit(): how many rows each source has in the step.
  absl::Status Expect(const Plan<Route>& plan, std::span<const int64_t> rows,
                      Stream stream = nullptr) const;
  // The outputs are the lane's own, and valid until its next Wait().
  absl::StatusOr<Route::Outputs> Wait(Stream stream = nullptr) const;
  // Both.
  absl::StatusOr<Route::Outputs> Run(const Plan<Route>& plan, const Route& inputs,
                                     Stream stream = nullptr) const;

  // The secret by which a source joins a merged lane.
  absl::StatusOr<std::string> Ticket(int64_t source) const;

  // From any thread, at any time.
  LaneStats stats() const;

 private:
  struct Parts;
  explicit Lane(std::shared_ptr<Parts> parts) : parts_(std::move(parts)) {}

  std::shared_ptr<Parts> parts_;
};

// Entries that a source has dropped.
struct SourceStats {
  uint64_t late = 0;        // The lane had gone on to a later step.
  uint64_t overflowed = 0;  // The ring stayed full for the time-out.
};

// One source of a merged lane. It needs the server only to join. From one thread at a time.
class LaneSource {
 public:
  // Its first step is the first that has been neither sent nor waited for.
  static absl::StatusOr<LaneSource> Join(const Router& router, std::string_view ticket);

  // Once for every step of the lane, even with no rows. `inputs` are as for Lane::Submit(), on the
  // host or on any one GPU, where this only queues a kernel and can be captured.
  absl::Status Submit(const Route& inputs, Stream stream = nullptr) const;

  SourceStats stats() const;

 private:
  struct Parts;
  explicit LaneSource(std::shared_ptr<Parts> parts) : parts_(std::move(parts)) {}

  std::shared_ptr<Parts> parts_;
};

}  // namespace moeroute
