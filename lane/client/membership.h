#pragma once

#include <absl/functional/function_ref.h>

#include <thread>
#include <vector>

#include "lane/protocol/source_calls.h"
#include "memory/region.h"
#include "transport/fork_guard.h"

namespace moeroute::lane {

// What a ticket gives.
struct RingHandles {
  memory::Descriptor ring;
  memory::Descriptor gpu_ring;
  memory::Descriptor lifeline;
};

// Whether a source that has submitted to this ring is still open, in a process that lives. It is
// asked through a descriptor that is not that source's own.
bool HasLiveSource(const memory::Descriptor& ring);

// A source's hold on its rings. Several sources may have one ticket, as when a worker restarts: the
// last to take it over is its holder, and the others write nothing more.
class Membership {
 public:
  // Checks the spec at the start of a ring.
  static absl::StatusOr<RingSpec> SpecIn(const memory::Descriptor& ring);
  static absl::StatusOr<std::unique_ptr<Membership>> Open(RingHandles handles);
  Membership(const Membership&) = delete;

  const RingSpec& spec() const { return spec_; }
  const RingLayout& layout() const { return layout_; }
  Ring& ring() const { return *mapping_.as<Ring>(); }
  Slowness slowness() const { return slowness_.Load(); }

  // Sets `owner_gone` when that is so, for as long as this lives.
  void WatchOwner(Signals& signals);
  // The first call takes the ticket over. `memory` gets what the result points to.
  absl::StatusOr<Attachment> AttachTo(Device device, std::vector<memory::Region>& memory);
  // Fails once another source has taken the ticket over.
  absl::Status CheckHeld() const;
  // Runs a submit of a host thread. No other source takes over while that may still write, as a
  // frozen process would when it thaws.
  absl::Status AsWriter(absl::FunctionRef<absl::Status()> submit) const;

 private:
  Membership() = default;

  absl::Status TakeOver();
  absl::Status BringInStep(const memory::Region& gpu_ring) const;

  RingHandles handles_;
  RingSpec spec_;
  RingLayout layout_;
  memory::Region mapping_;
  memory::Descriptor presence_;  // Has a shared lock on the ring, which ends with this process.
  std::optional<transport::ClosedInChildren> not_inherited_;
  uint64_t holder_ = 0;  // 0 until it takes over.
  Word<Slowness> slowness_;
  std::jthread watcher_;
};

}  // namespace moeroute::lane
