// What a lane's calls take and give. client/lane.h has the calls.
#pragma once

#include <absl/time/time.h>

#include <cstdint>

#include <string>
#include <variant>
#include <vector>

#include "kernels/tensor.h"

namespace moeroute {

// What a step gives when the server does not answer it in time.
enum class OnTimeout : int32_t {
  kLocal,    // The same routes, computed here.
  kInvalid,  // Those of no live rows: ids -1, weights 0.
};

// What a merged lane's step gives when a source's rows have not come.
enum class OnMissing : int32_t {
  kRaise,  // It fails. Those rows have ids -1 and NaN for weights.
  kSkip,   // It goes on. Those rows have ids -1 and weights 0.
};

struct LaneOptions {
  int64_t max_tokens = 0;  // Of a step, or of each source in it.
  Device device;
  absl::Duration timeout = absl::Milliseconds(5);  // For the server, once the sources are there.
  OnTimeout on_timeout = OnTimeout::kLocal;
  int64_t sources = 0;  // Not 0 for a merged lane.
  // Reach a GPU server and sources through pinned host memory, even where they could map this
  // GPU's.
  bool pinned = false;

  // Not 0 for an exchange: a merged lane that carries hidden states in, and the output back.
  int64_t hidden_size = 0;
  DType hidden_dtype = DType::kBfloat16;
  absl::Duration reply_timeout = absl::Seconds(10);  // How long its sources wait for the output.
  // How long a merged lane waits for its sources, and a source for room in its ring.
  absl::Duration source_timeout = absl::Seconds(10);
  OnMissing on_missing =
      OnMissing::kRaise;  // An exchange always goes on: that source's step fails.
};

// Which step of a merged lane a call is for.
struct StepName {
  // A number, or int64 [1] on the caller's device, which a graph's replay reads anew.
  std::variant<std::monostate, int64_t, Tensor> step;
  // For the lane's owner, by default the plan's `layer`, or else the plan's place in the lane. A
  // source may leave it out only if the lane has one plan.
  int64_t layer = -1;
};

// The counts are of steps that have finished.
struct LaneStats {
  uint64_t served = 0;
  uint64_t resident = 0;                 // Those of them that a resident kernel served.
  uint64_t fallbacks = 0;                // Steps for which the server, or a source, was late.
  uint64_t refused = 0;                  // Those of them that the server answered with an error.
  std::string server_device;             // "cpu", or "cuda:N" as the server numbers it.
  std::string why_cpu;                   // For a lane on a GPU that the CPU serves.
  std::vector<int64_t> missing_sources;  // Late, dead or mismatched in the last step.
  std::vector<uint64_t> missed_steps;    // By source.
  // Steps that a lane on a GPU chose to route itself: an exchange, when that was quicker than
  // waiting, and any whose server would give a gate other bits. Any lane also routes a step
  // itself if a plan is updated while that step is open.
  uint64_t in_line = 0;
  std::string why_slow;  // For an exchange whose sources are badly placed.
};

struct SourceStats {
  uint64_t late = 0;        // Entries dropped since the lane had gone on to a later step.
  uint64_t overflowed = 0;  // Entries dropped since the ring stayed full for `source_timeout`.
  uint64_t unanswered = 0;  // Steps for which Receive() had no reply.
  bool owner_gone = false;  // An exchange's owner has closed it, or died.
  std::string why_slow;     // From its first step on, if it is badly placed.
};

}  // namespace moeroute
