#pragma once

#include <absl/time/time.h>

#include <chrono>

#include "lane/protocol/layout.h"
#include "lane/server/device.h"
#include "lane/server/resident_kernel.h"
#include "lane/server/step_kernels.h"
#include "memory/region.h"

namespace moeroute::lane {

// Is told what a lane's server does, on the thread that serves it.
class Observer {
 public:
  virtual ~Observer() = default;
  virtual void Answered(std::chrono::nanoseconds /*time*/, bool /*refused*/) {}
  virtual void AnsweredByResident(uint64_t /*steps*/) {}
  virtual void FellBack(uint64_t /*steps*/) {}
};

// The server's side of a lane. For one thread at a time.
class ServedLane {
 public:
  struct Details {
    std::shared_ptr<Observer> observer = std::make_shared<Observer>();
    Layout layout;
    absl::Duration timeout;
    const ServingDevice* gpu = nullptr;  // Null for the CPU.
    std::vector<Tally> tallies;          // By plan.
    memory::Region mailbox;
    memory::Region data;
    bool data_on_peer = false;
    std::vector<memory::Region> rings;
    std::vector<memory::Region> gpu_rings;    // One for each ring, or none.
    std::vector<std::shared_ptr<void>> held;  // For as long as the lane is served.
  };

  static absl::StatusOr<std::shared_ptr<ServedLane>> Open(Details details);
  ServedLane(const ServedLane&) = delete;
  // Waits for its work on the GPU.
  ~ServedLane();

  struct News {
    bool request = false;  // One has come since the last poll.
    bool served = false;   // On a GPU, that means queued, with its answer in unsent().
  };
  // Serves the open request, if there is one and it is ready and the lane is not lent.
  News Poll();
  std::optional<Delivery>& unsent() { return unsent_; }

  // A lane on a GPU's own memory can be lent to a resident kernel, unless it is merged or has a
  // gate.
  bool lendable() const { return lent_lane_.has_value(); }
  LentLane Lend();
  // Serves the request that the kernel could not, and stores that step's job.
  void TakeBack(const LentLane& lent);

  // A word for each of the plan's CountedIds(), which any thread may read.
  const Word<uint64_t>* Ledger(size_t plan) const;
  // It goes before the lane's memory does.
  void Hold(std::shared_ptr<void> object) { details_.held.push_back(std::move(object)); }

  // Its last request.
  std::chrono::steady_clock::time_point seen_at() const { return seen_at_; }
  // How long its client waits.
  absl::Duration timeout() const { return details_.timeout; }

 private:
  explicit ServedLane(Details details);

  absl::Status Attach();
  absl::Status AllocateOnGpu();
  absl::StatusOr<char*> AddressOf(const memory::Region& region);
  // False if the request is not ready.
  bool Serve(Request request);
  // Each gives nothing while a source is awaited.
  absl::StatusOr<std::optional<Delivery>> Run(Request request);
  absl::StatusOr<std::optional<Delivery>> RunMerged(Request request);
  absl::StatusOr<std::optional<Delivery>> RunFrame(Request request, const Frame& frame,
                                                   uint32_t digest);
  absl::Status StoreJob(Request request);
  template <class Launch>
  absl::Status Queue(Launch launch) const;
  void CountFallbacks();
  Mailbox& mailbox() const { return *details_.mailbox.as<Mailbox>(); }

  Details details_;
  Device device_;
  kernels::Queue queue_;
  std::vector<memory::Region> pinned_;
  DataHeader* header_ = nullptr;  // The device's address, as are those of rings_.
  char* slot_ = nullptr;
  std::vector<RingPair> rings_;
  Tensor own_outputs_;  // If the slot is on another device.
  // 0, 1, 2 and so on. A route reads its live count from here, and not from another device.
  Tensor counts_;
  Tensor jobs_;
  std::optional<LentLane> lent_lane_;
  std::optional<Delivery> unsent_;
  std::chrono::steady_clock::time_point seen_at_;
  bool lent_ = false;
  uint16_t seen_ = 0;
  uint16_t answered_ = 0;
  bool warned_ = false;
};

}  // namespace moeroute::lane
