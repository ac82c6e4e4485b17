// Remote routing through shared memory, without an RPC. See docs/lanes.md.
#pragma once

#include <absl/status/statusor.h>

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "client/router.h"
#include "lane/options.h"

namespace moeroute {

namespace lane {
class Source;
}

// One step at a time: a call that overlaps another thread's is refused. On a GPU its calls only
// queue kernels, in order even across streams, and can be captured into a graph; keep the lane for
// as long as that graph.
class Lane {
 public:
  // `router` is connected over a Unix socket, and made the plans.
  static absl::StatusOr<Lane> Open(const Router& router, const std::vector<Plan<Route>>& plans,
                                   const LaneOptions& options);

  // Logits that are written here, in stream order before Submit(), are not copied within the
  // device.
  absl::StatusOr<Tensor> Logits(const Plan<Route>& plan, int64_t rows) const;

  // `inputs` has the logits, or a gate's hidden_states, and perhaps live_rows, is_padding and
  // input_ids, on the lane's device. Its parameters are not read: they are the plan's.
  absl::Status Submit(const Plan<Route>& plan, const Route& inputs, Stream stream = nullptr) const;
  // For a merged lane, in place of Submit(): how many rows each source has in the step.
  absl::Status Expect(const Plan<Route>& plan, std::span<const int64_t> rows,
                      Stream stream = nullptr) const;
  // The same for a step with a name. An exchange's step may have no plan. `block_size` is at most
  // the plan's, and replaces it for this step; 0 leaves the alignment out.
  absl::Status Expect(const std::optional<Plan<Route>>& plan, std::span<const int64_t> rows,
                      const StepName& name, Stream stream = nullptr,
                      std::optional<int64_t> block_size = std::nullopt) const;
  // The outputs are the lane's own, and valid until its next Wait(). An exchange's have the
  // sources' hidden_states.
  absl::StatusOr<Route::Outputs> Wait(Stream stream = nullptr) const;
  // Submit() and Wait().
  absl::StatusOr<Route::Outputs> Run(const Plan<Route>& plan, const Route& inputs,
                                     Stream stream = nullptr) const;
  // Sends an exchange's sources their rows of `output`, which is like the last hidden_states.
  absl::Status Reply(const Tensor& output, Stream stream = nullptr) const;

  // Adds routes that were computed without the lane, as those of a step over its max_tokens may be,
  // to the server's load for that plan. `ids` are a route's output, on the lane's device.
  absl::Status Count(const Plan<Route>& plan, const Tensor& ids, Stream stream = nullptr) const;

  // The secret by which a source joins a merged lane.
  absl::StatusOr<std::string> Ticket(int64_t source) const;

  // From any thread, at any time. No wait, begun or to come, waits for a source any longer.
  void GiveUp() const;
  // Likewise.
  LaneStats stats() const;

 private:
  struct Parts;
  explicit Lane(std::shared_ptr<Parts> parts) : parts_(std::move(parts)) {}

  std::shared_ptr<Parts> parts_;
};

// One source of a merged lane. It needs the server only to join. From one thread at a time.
class LaneSource {
 public:
  // Its first Submit() takes the ticket over from any other source that has it.
  static absl::StatusOr<LaneSource> Join(const Router& router, std::string_view ticket);

  // For a counted step: once for each, even with no rows. `inputs` are as for Lane::Submit(), on
  // the host or on any one GPU, where this only queues kernels and can be captured.
  absl::Status Submit(const Route& inputs, Stream stream = nullptr) const;
  // The same with a name or hidden states. A step with a gate, or no plan, needs no logits.
  absl::Status Submit(const Route& inputs, const Tensor& hidden_states, const StepName& name,
                      Stream stream = nullptr) const;
  // Fills `output`, which is like the last hidden states, with the owner's reply to them. If none
  // comes it gets zeros, and stats() counts the step.
  absl::Status Receive(const Tensor& output, Stream stream = nullptr) const;

  // Moves to a lane of the same shape, as when its owner has restarted, and captured graphs move
  // with it. It waits for its GPU, where no graph of this source may be running but on `stream`.
  absl::Status Rejoin(const Router& router, std::string_view ticket, Stream stream = nullptr) const;

  // From any thread, at any time.
  SourceStats stats() const;

 private:
  explicit LaneSource(std::shared_ptr<lane::Source> source) : source_(std::move(source)) {}

  std::shared_ptr<lane::Source> source_;
};

}  // namespace moeroute
