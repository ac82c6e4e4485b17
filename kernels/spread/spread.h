// Spreading: shares each replicated expert's routes among its replicas, so that the busiest rank
// has few. This file holds the arguments, and the steps that both back ends share.
//
// The routes start evenly shared. Then, in each of a few passes, every such expert in the order of
// the ids takes its routes back and pours them onto its least loaded ranks.
#pragma once

#include <cstddef>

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

// The tables of one call. Threads may work at once on experts that have no rank in common.
class Spreader {
 public:
  static constexpr size_t Bytes(const SpreadArgs& args) {
    return sizeof(int32_t) * (1 + 2 * args.experts + 2 * args.rank_count + args.slots) +
           sizeof(int16_t) * (3 * args.experts + args.slots);
  }

  // Rank loads and the experts' `routes` and `placed` must start as zeros, as must the first word.
  MOEROUTE_SHARED Spreader(const SpreadArgs& args, int32_t* memory)
      : routes(memory + 1),
        placed(routes + args.experts),
        args_(args),
        used_(memory),
        loads_(placed + args.experts),
        marks_(loads_ + args.rank_count),
        shares_(marks_ + args.rank_count),
        slots_(reinterpret_cast<int16_t*>(shares_ + args.slots)),
        firsts_(slots_ + args.slots),
        counts_(firsts_ + args.experts),
        passes_(counts_ + args.experts) {}

  // So many words from the start hold all that.
  MOEROUTE_SHARED int32_t ClearedWords() const { return static_cast<int32_t>(marks_ - used_); }

  // Reads the expert's row of the map, once, and shares its routes out. Any threads may at once.
  MOEROUTE_SHARED void Begin(int32_t expert) const {
    const int64_t given = args_.replica_count[expert];
    const auto slot_of = [&](int32_t replica) {
      return args_.replica_map.Below(args_.slots, expert * args_.max_replicas + replica);
    };
    counts_[expert] = 0;
    passes_[expert] = kSpreadPasses;
    firsts_[expert] = static_cast<int16_t>(given <= 1 ? slot_of(0) : -1);
    if (firsts_[expert] >= 0) Add(loads_ + args_.ranks.PartOf(firsts_[expert]), routes[expert]);
    if (given <= 1 || given > args_.max_replicas) return;
    const auto count = static_cast<int32_t>(given);
    const int32_t first = Add(used_, count);
    if (first + count > args_.slots) return;
    for (int32_t i = 0; i < count; ++i) {
      slots_[first + i] = static_cast<int16_t>(slot_of(i));
      if (slots_[first + i] < 0) return;
    }
    firsts_[expert] = static_cast<int16_t>(first);
    counts_[expert] = static_cast<int16_t>(count);
    passes_[expert] = 0;
    for (int32_t i = 0; i < count; ++i)
      Add(loads_ + RankOf(first + i), shares_[first + i] = (routes[expert] + i) / count);
  }

  MOEROUTE_SHARED bool IsReplicated(int32_t expert) const { return counts_[expert] > 0; }
  MOEROUTE_SHARED bool HasTurnsLeft(int32_t expert) const {
    return passes_[expert] < kSpreadPasses;
  }
  // Turns that have a rank in common must be taken in this order.
  MOEROUTE_SHARED int32_t NextTurn(int32_t expert) const {
    return passes_[expert] * args_.experts + expert;
  }
  // Calls body(mark) for each of a replicated expert's ranks. A mark must not start negative. It is
  // the caller's but for the turns of that rank's experts, which may leave it negative.
  template <class Body>
  MOEROUTE_SHARED void ForMarks(int32_t expert, Body body) const {
    for (int32_t i = firsts_[expert]; i < End(expert); ++i) body(marks_[RankOf(i)]);
  }
  MOEROUTE_SHARED int32_t* marks() const { return marks_; }

  MOEROUTE_SHARED void TakeTurn(int32_t expert) const {
    const int32_t first = firsts_[expert];
    const int32_t pass = passes_[expert]++;
    for (int32_t i = first; i < End(expert); ++i) loads_[RankOf(i)] -= shares_[i];
    if (pass == 0) KeepOneReplicaARank(expert);
    const int32_t end = End(expert);
    int32_t level = INT32_MAX;
    int32_t left_over = 0;
    for (bool settled = false; !settled;) {
      int32_t sum = routes[expert];
      int32_t below = 0;
      int32_t highest = 0;
      for (int32_t i = first; i < end; ++i) {
        const int32_t load = loads_[RankOf(i)];
        if (load > level) continue;
        sum += load;
        ++below;
        highest = load > highest ? load : highest;
      }
      level = sum / below;  // NOLINT(clang-analyzer-core.DivideZero): the least is never above it.
      left_over = sum - level * below;
      settled = highest <= level;
    }
    // Odd routes go to the first replicas and to the last by turns, which lets them travel on.
    for (int32_t n = 0; n < end - first; ++n) {
      const int32_t i = pass % 2 == 0 ? first + n : end - 1 - n;
      int32_t& load = loads_[RankOf(i)];
      shares_[i] = load <= level ? level - load + (left_over-- > 0 ? 1 : 0) : 0;
      load += shares_[i];
    }
    for (int32_t i = first + 1; !HasTurnsLeft(expert) && i < end; ++i) shares_[i] += shares_[i - 1];
  }

  // After the last turn, for the route that has `number` of its expert's before it.
  MOEROUTE_SHARED void Place(int32_t route, int32_t expert, int32_t number) const {
    int32_t id = firsts_[expert];
    if (IsReplicated(expert)) {
      int32_t low = id;
      for (int32_t high = End(expert) - 1; low < high;) {
        const int32_t middle = (low + high) / 2;
        if (number < shares_[middle]) {
          high = middle;
        } else {
          low = middle + 1;
        }
      }
      id = slots_[low];
    }
    if (args_.shared_per_rank && id >= 0) id += args_.ranks.PartOf(id);
    args_.ids.Set(route, args_.id_copy[route] = id);
  }

  // By expert, and the caller's to count.
  int32_t* const routes;
  int32_t* const placed;

 private:
  static MOEROUTE_SHARED int32_t Add(int32_t* sum, int32_t amount) {
#ifdef __CUDA_ARCH__
    return atomicAdd(sum, amount);
#else
    return (*sum += amount) - amount;
#endif
  }

  MOEROUTE_SHARED int32_t RankOf(int32_t replica) const {
    return args_.ranks.PartOf(slots_[replica]);
  }
  MOEROUTE_SHARED int32_t End(int32_t expert) const { return firsts_[expert] + counts_[expert]; }

  MOEROUTE_SHARED void KeepOneReplicaARank(int32_t expert) const {
    int32_t kept = firsts_[expert];
    for (int32_t i = kept; i < End(expert); ++i) {
      int32_t& mark = marks_[RankOf(i)];
      if (mark != ~expert) slots_[kept++] = slots_[i];
      mark = ~expert;
    }
    counts_[expert] = static_cast<int16_t>(kept - firsts_[expert]);
  }

  const SpreadArgs& args_;
  int32_t* used_;  // Of the replicas' tables.
  // By rank.
  int32_t* loads_;
  int32_t* marks_;
  // By replica. After an expert's last turn each share includes those before it.
  int32_t* shares_;
  int16_t* slots_;
  // By expert. One that is not replicated has a count of 0, and as `first` its slot, or -1.
  int16_t* firsts_;
  int16_t* counts_;
  int16_t* passes_;
};

}  // namespace moeroute::kernels
