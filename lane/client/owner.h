#pragma once

#include <optional>
#include <span>
#include <thread>

#include "lane/client/counts.h"
#include "lane/client/exclusive.h"

namespace moeroute::lane {

// Takes a lane's steps: it checks each call and performs it on the lane's device. It knows a server
// only by the shared memory. client/lane.h describes the calls; a plan is its place in the lane.
//
// This is what PlainLane, MergedLane and Exchange share. It refuses the calls that a kind lacks.
class Owner {
 public:
  struct Setup {
    Layout layout;
    LaneOptions options;
    std::shared_ptr<const SharedMemory> memory;
  };

  template <class Kind>
  static absl::StatusOr<std::unique_ptr<Owner>> Open(Setup setup) {
    std::unique_ptr<Owner> owner = std::make_unique<Kind>();
    RETURN_IF_ERROR(owner->Attach(setup));
    return owner;
  }
  virtual ~Owner() = default;

  virtual absl::StatusOr<Tensor> Logits(uint32_t plan, int64_t rows);
  virtual absl::Status Submit(uint32_t plan, const Route& inputs, Stream stream);
  virtual absl::StatusOr<Route::Outputs> Run(uint32_t plan, const Route& inputs, Stream stream);
  virtual absl::Status Expect(std::optional<uint32_t> plan, std::span<const int64_t> rows,
                              const StepName& name, Stream stream,
                              std::optional<int64_t> block_size);
  virtual absl::Status Reply(const Tensor& output, Stream stream, bool latest);
  virtual void GiveUp(std::optional<int64_t> /*source*/) const {}
  absl::StatusOr<Route::Outputs> Wait(Stream stream);
  absl::Status Count(uint32_t plan, Tensor ids, Stream stream);
  absl::Status Check(Stream stream);

  // From any thread, once the server has a plan's update or is paused. The answer to a request
  // from before then is discarded.
  absl::Status NoteUpdate();
  LaneStats stats() const { return counts_->Read(*memory_); }
  bool captured() const { return endpoint_->captured(); }

 protected:
  virtual absl::Status Attach(Setup& setup);
  // Performs the wait for the open step.
  virtual absl::StatusOr<Route::Outputs> Finish(Stream stream) = 0;

  // For a call that begins a step. It reports earlier failures instead.
  absl::StatusOr<Exclusive::Held> BeginStep(Stream stream);
  // For a step of that plan, or of none.
  Channel ChannelFor(std::optional<uint32_t> plan) const;
  // On the host, a thread's outputs are never written by another thread's step.
  absl::Status PlaceOutputsForThisThread();
  // Runs the frame if the wait before it has found no answer.
  absl::Status RunUnlessServed(const Frame& frame, const int32_t* live_rows, Stream stream) const;
  absl::Status AddToLedger(uint32_t plan, const Tensor& ids, Stream stream,
                           bool only_if_missing = false) const;

  std::shared_ptr<const SharedMemory> memory_;
  std::unique_ptr<Endpoint> endpoint_;  // It goes first, and waits for the calls.
  Layout layout_;
  Channel channel_;
  Exclusive exclusive_;
  memory::Region inputs_;
  char* servers_inputs_ = nullptr;  // Null if the server reads inputs_.
  memory::Region outputs_;          // The answer slot's copy, and then an exchange's hidden states.

 private:
  // Makes new room for the outputs, and points the layout at it.
  absl::Status PlaceOutputs();

  std::unique_ptr<CountReader> counts_;
  memory::Region totals_;  // What the ledger is a copy of.
  std::thread::id outputs_thread_;
  std::mutex updates_mutex_;
  uint64_t updates_ = 0;
};

}  // namespace moeroute::lane
