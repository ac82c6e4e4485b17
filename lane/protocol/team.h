// The threads that perform a call. Each call is written once, as Perform(call, team), for this team
// and for a kernel's, in lane/client/grid_team.cuh.
#pragma once

#include "lane/protocol/gathering.h"

namespace moeroute::lane {

// A pick for each source, and one word more.
inline constexpr int kMaxAgreed = kMaxSources + 1;

inline constexpr int kMostBlocks = 128;

// Where the blocks of a kernel meet. It is all zeros between calls.
struct GridScratch {
  std::array<Word<Pick>, size_t{kMostBlocks} * kMaxAgreed> agreed;  // A copy for each block.
  uint32_t finished = 0;
};

// One thread of the host.
class HostTeam {
 public:
  // Before this a call may read only what no earlier call writes.
  void Begin() const {}
  Threads threads() const { return {}; }

  // A few threads, the deciders, run `decide`, which fills the first `count` of agreed(). All then
  // see those, and the deciders run `record` while the others run `copy(threads)`. False if that
  // copy is left to a later launch.
  template <class Decide, class Record, class Copy>
  bool Run(int /*count*/, Decide decide, Record record, Copy copy) const {
    decide();
    record();
    copy(threads());
    return true;
  }
  Pick* agreed() { return agreed_.data(); }

  // Among the deciders.
  Threads deciders() const { return {}; }
  bool leads() const { return true; }
  // Also makes each one's writes visible to the others.
  bool Any(bool holds) const { return holds; }
  // What is waited for no longer needs room on the device, so the next kernel may take some.
  void AdmitLaterKernels() const {}

  // True for one thread, once the writes of all have that reach.
  bool Finish(Reach /*reach*/) const { return true; }

 private:
  std::array<Pick, kMaxAgreed> agreed_;
};

}  // namespace moeroute::lane
