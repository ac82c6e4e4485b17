#pragma once

#include <optional>
#include <span>
#include <thread>

#include "lane/client/counts.h"
#include "lane/client/exclusive.h"
#include "lane/protocol/merged_calls.h"

namespace moeroute::lane {

// Takes a lane's steps: it checks each call and performs it on the lane's device. It knows a server
// only by the shared memory. client/lane.h describes the calls; a plan is its place in the lane.
class Owner {
 public:
  static absl::StatusOr<std::unique_ptr<Owner>> Open(Layout layout, const LaneOptions& options,
                                                     std::shared_ptr<const SharedMemory> memory);

  absl::StatusOr<Tensor> Logits(uint32_t plan, int64_t rows);
  absl::Status Submit(uint32_t plan, const Route& inputs, Stream stream);
  absl::Status Expect(std::optional<uint32_t> plan, std::span<const int64_t> rows,
                      const StepName& name, Stream stream, std::optional<int64_t> block_size = {});
  absl::StatusOr<Route::Outputs> Wait(Stream stream);
  absl::StatusOr<Route::Outputs> Run(uint32_t plan, const Route& inputs, Stream stream);
  absl::Status Reply(const Tensor& output, Stream stream);
  absl::Status Count(uint32_t plan, Tensor ids, Stream stream);
  void GiveUp() const { memory_->mailbox.region.as<Mailbox>()->given_up.Put(1); }
  LaneStats stats() const { return counts_->Read(*memory_); }

 private:
  Owner() = default;

  absl::Status Attach(const LaneOptions& options);
  // Makes new room for the outputs, and points the layout at it.
  absl::Status PlaceOutputs();
  // On the host, a thread's outputs are never written by another thread's step.
  absl::Status PlaceOutputsForThisThread();

  // For the open step.
  Channel StepChannel() const;
  absl::StatusOr<SubmitCall> Prepare(uint32_t plan, const Route& inputs);
  // Performs `submit` first, unless it is null.
  absl::StatusOr<Route::Outputs> Finish(const SubmitCall* submit, Stream stream);
  absl::StatusOr<Route::Outputs> FinishMerged(Stream stream);
  absl::Status AddToLedger(uint32_t plan, const Tensor& ids, Stream stream) const;
  // Runs the frame if the wait before it has found no answer.
  absl::Status RunUnlessServed(const Frame& frame, Stream stream) const;

  std::shared_ptr<const SharedMemory> memory_;
  std::unique_ptr<End> end_;  // It goes first, and waits for the calls.
  std::unique_ptr<CountReader> counts_;
  Layout layout_;
  Channel channel_;
  memory::Region inputs_;
  char* servers_inputs_ = nullptr;  // Null if the server reads inputs_.
  memory::Region outputs_;          // The answer slot's copy, and then the hidden states.
  memory::Region totals_;           // What the ledger is a copy of.
  std::thread::id outputs_thread_;
  std::vector<RingPair> rings_;
  RingLayout ring_;

  Exclusive exclusive_;
  std::optional<Request> request_;    // Of the open step, unless it has no plan.
  BlockSize block_size_;              // Likewise.
  Sources expected_;                  // In the open step.
  std::optional<Sources> unreplied_;  // In the last step that was waited for.
  std::optional<std::pair<uint32_t, Tensor>>
      uncounted_;  // Its plan and ids, for the reply to count.
};

}  // namespace moeroute::lane
