// Spreading: shares each replicated expert's routes among its replicas, so that the busiest rank
// has few. This file holds the arguments, and the steps that both back ends share.
//
// The routes start evenly shared. Then, in each of a few passes, every such expert in the order of
// the ids takes its turn: it takes its routes back and pours them onto its least loaded ranks,
// which so reach one level. Of its replicas on one rank, only the first gets any.
#pragma once

#include "kernels/partition.h"

namespace moeroute::kernels {

// On bench/replicas.py's traffic, more would gain under 0.3%.
inline constexpr int kSpreadPasses = 4;

// It replaces the logical ids that a selection wrote, in its output and in its copy.
struct SpreadArgs {
  int32_t* id_copy = nullptr;
  Integers ids;
  const int32_t* only_if = nullptr;  // As SelectArgs'.
  int32_t routes = 0;                // With those to shared experts, which stay.
  Divisor columns;
  int32_t topk = 0;
  int32_t experts = 0;

  Integers replica_map;
  Integers replica_count;
  int32_t max_replicas = 0;
  int32_t slots = 0;
  int32_t rank_count = 0;
  Partition ranks;
  bool shared_per_rank = false;
};

// The expert of a route that is to be placed, or -1.
MOEROUTE_SHARED int32_t ExpertOfRoute(const SpreadArgs& args, int32_t route) {
  const int32_t column = route - args.columns.Floor(route) * args.columns.value();
  return column < args.topk ? args.id_copy[route] : -1;
}

// At least 1, as for the hash, or 0 if the map's row cannot hold so many.
MOEROUTE_SHARED int32_t ReplicasOf(const SpreadArgs& args, int32_t expert) {
  const int64_t given = args.replica_count[expert];
  return given > args.max_replicas ? 0 : given < 1 ? 1 : static_cast<int32_t>(given);
}

// -1 if the map's entry is not a slot.
MOEROUTE_SHARED int32_t SlotOf(const SpreadArgs& args, int32_t expert, int32_t replica) {
  return args.replica_map.Below(args.slots, expert * args.max_replicas + replica);
}

// Slot -1 counts as the first rank's.
MOEROUTE_SHARED int32_t RankOfSlot(const SpreadArgs& args, int32_t slot) {
  return args.ranks.PartOf(slot < 0 ? 0 : slot);
}

// Whether a rank is at or below the level at which so many ranks would have `sum` between them. A
// turn starts with none, which lets all pass, and leaves out the high ranks until no more are.
MOEROUTE_SHARED bool IsLow(int32_t load, int32_t sum, int32_t ranks) {
  return int64_t{load} * ranks <= sum;
}

// The load of the rank at `place` among the low ones, after a turn. Odd routes go to the first and
// to the last in alternate passes, which lets them travel on.
MOEROUTE_SHARED int32_t LevelAt(int32_t place, uint32_t sum, uint32_t ranks, int pass) {
  const uint32_t from_the_end = pass % 2 == 0 ? ranks - 1 - place : place;
  return static_cast<int32_t>((sum + from_the_end) / ranks);
}

MOEROUTE_SHARED void SendRoute(const SpreadArgs& args, int32_t route, int32_t slot) {
  if (args.shared_per_rank && slot >= 0) slot += args.ranks.PartOf(slot);
  args.ids.Set(route, args.id_copy[route] = slot);
}

}  // namespace moeroute::kernels
