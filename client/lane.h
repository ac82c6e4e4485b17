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

namespace client {
template <class T>
class Closable;
}
namespace lane {
class Source;
}

// One step at a time: a call that overlaps another thread's is refused. On a GPU its calls only
// queue kernels, in order even across streams, and can be captured into a graph. Copies share
// one lane. It ends with the last of them, or once a graph has captured it, only with Close().
//
// A step that fails on a GPU cannot return its error. Check() returns it, and so does the next call
// that is not captured. If that call would begin a step it does not, and if it ends one it still
// does.
class Lane {
 public:
  // `router` is connected over a Unix socket, and made the plans.
  static absl::StatusOr<Lane> Open(const Router& router, const std::vector<Plan<Route>>& plans,
                                   const LaneOptions& options);

  // Logits that are written here, in stream order before Submit(), are not copied within the
  // device.
  absl::StatusOr<Tensor> Logits(const Plan<Route>& plan, int64_t rows) const;

  // `inputs` has the logits, or a gate's hidden_states, and any other inputs that the plan takes,
  // on the lane's device. Each parameter is at its default or the plan's.
  absl::Status Submit(const Plan<Route>& plan, const Route& inputs, Stream stream = nullptr) const;
  // For a merged lane, in place of Submit(): how many rows each source has in the step. An
  // exchange's step may have no plan. `block_size` is at most the plan's, and replaces it for this
  // step; 0 leaves the alignment out.
  absl::Status Expect(const std::optional<Plan<Route>>& plan, std::span<const int64_t> rows,
                      const StepName& name, Stream stream = nullptr,
                      std::optional<int64_t> block_size = std::nullopt) const;
  // The outputs are the lane's own, and valid until its next Wait(). An exchange's have the
  // sources' hidden_states. A merged lane's step fails with DeadlineExceeded if it lacks a source.
  absl::StatusOr<Route::Outputs> Wait(Stream stream = nullptr) const;
  // Submit() and Wait().
  absl::StatusOr<Route::Outputs> Run(const Plan<Route>& plan, const Route& inputs,
                                     Stream stream = nullptr) const;
  // Sends an exchange's sources their rows of `output`, which is like the last hidden_states. If
  // an earlier step has had no reply, it is refused unless `latest` says that the last one is
  // meant.
  absl::Status Reply(const Tensor& output, Stream stream = nullptr, bool latest = false) const;

  // Adds routes that were computed without the lane, as those of a step over its max_tokens may be,
  // to the server's load for that plan. `ids` are a route's output, on the lane's device.
  absl::Status Count(const Plan<Route>& plan, const Tensor& ids, Stream stream = nullptr) const;

  // The secret by which a source joins a merged lane.
  absl::StatusOr<std::string> Ticket(int64_t source) const;

  // Waits for `stream`, and returns an error if a step has failed since the last such error.
  absl::Status Check(Stream stream = nullptr) const;

  // These are for any thread, at any time.
  //
  // No wait, begun or to come, waits for that source until its ticket is taken over. By default
  // that goes for each source that is dead, overdue or was absent from the last step, and if there
  // is none, for all.
  absl::Status GiveUp(std::optional<int64_t> source = std::nullopt) const;
  // Empty after Close().
  LaneStats stats() const;
  // Waits for its calls on the GPU, but not for a graph's replays. Later calls fail.
  void Close() const;

 private:
  struct Parts;
  explicit Lane(std::unique_ptr<Parts> parts);

  std::shared_ptr<client::Closable<Parts>> parts_;
};

// One source of a merged lane. It needs the server only to join. From one thread at a time. It
// ends, and reports failures, as a Lane does.
class LaneSource {
 public:
  // Its first Submit() takes the ticket over from any other source that has it.
  static absl::StatusOr<LaneSource> Join(const Router& router, std::string_view ticket);

  // `inputs` are as for Lane::Submit(), without parameters, on the host or on any one GPU, where
  // this only queues kernels and can be captured. A step with a gate, or no plan, has no logits.
  absl::Status Submit(const Route& inputs, const Tensor& hidden_states, const StepName& name,
                      Stream stream = nullptr) const;
  // Fills `output`, which is like the last hidden states, with the owner's reply to them. If none
  // comes it gets NaN, and the step fails with DeadlineExceeded, or Unavailable if the owner has
  // gone. If an earlier step has not been received, it is refused unless `latest` says that the
  // last is meant.
  absl::Status Receive(const Tensor& output, Stream stream = nullptr, bool latest = false) const;
  absl::Status Check(Stream stream = nullptr) const;

  // Moves to a lane of the same shape, as when its owner has restarted, and captured graphs move
  // with it. It waits for its GPU, where no graph of this source may be running but on `stream`.
  absl::Status Rejoin(const Router& router, std::string_view ticket, Stream stream = nullptr) const;

  // From any thread: takes an exchange's owner to have gone, until Rejoin().
  void GiveUp() const;

  // From any thread, at any time.
  SourceStats stats() const;
  void Close() const;

 private:
  explicit LaneSource(std::unique_ptr<lane::Source> source);

  std::shared_ptr<client::Closable<lane::Source>> source_;
};

}  // namespace moeroute
