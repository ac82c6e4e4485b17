// How an owner adds routes that the server has not seen to its load.
#pragma once

#include "lane/protocol/owner_calls.h"

namespace moeroute::lane {

// The owner counts on its own device, and copies a plan's totals into its part of the ledger, which
// follows the mailbox. The server reads that when it is asked for the load.
struct CountCall {
  static constexpr bool kWaits = false;
  // A call that shows the totals is one block's, and so has at most so many routes.
  static constexpr int32_t kMostRoutesWhenShowing = 1536;

  GridScratch* scratch() const { return &state->scratch; }
  // A count is as slow as such a copy.
  constexpr int64_t bytes() const { return int64_t{16} * routes; }

  OwnerState* state = nullptr;
  kernels::Integers ids;
  int32_t routes = 0;
  int32_t experts = 0;
  Counter* totals = nullptr;
  Word<uint64_t>* shown = nullptr;  // Null only to count.
  bool only_if_missing = false;     // Only if the last step lacked a source.
};

template <class Team>
MOEROUTE_SHARED void Perform(const CountCall& call, Team& team) {
  team.Begin();
  if (call.only_if_missing && call.state->counts.missing.Load() == 0) return;
  team.threads().ForEach(call.routes, [&](int32_t route) {
    const int32_t id = call.ids.Below(call.experts, route);
    if (id >= 0) call.totals[id].IncrementNearby();
  });
  if (call.shown == nullptr) return;
  const auto show = [&](Threads threads) {
    threads.ForEach(call.experts, [&](int32_t id) { call.shown[id].Put(call.totals[id].Peek()); });
  };
  team.Run(0, [] {}, [] {}, show);
}

}  // namespace moeroute::lane
