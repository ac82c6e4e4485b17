// A thread block works out every replica's share. A warp takes an expert's turn, with a lane for
// each replica, as soon as the turns before it on those ranks are over. That gives what one thread
// would.
#pragma once

#include "kernels/cuda/launch.cuh"
#include "kernels/spread/spread.h"
#include "kernels/spread/tuning.h"

namespace moeroute::kernels {

inline constexpr int kSpreadingWarps = kSpreadingThreads / kWarpSize;

template <class Body>
__device__ __forceinline__ void ForEach(int count, Body body) {
#pragma unroll 1
  for (int i = threadIdx.x; i < count; i += kSpreadingThreads) body(i);
}

class BlockSpreader {
 public:
  static constexpr int SharedBytes(int experts, int slots, int ranks) {
    const int words = CeilDiv(experts, kWarpSize);
    return 8 * ranks + 4 * (1 + words + experts + slots + slots / 2) +
           2 * (2 * kWarpSize * words + 3 * slots + slots / 2);
  }

  __device__ __forceinline__ BlockSpreader(const SpreadArgs& args, char* shared)
      : args_(args),
        words_(CeilDiv(args.experts, kWarpSize)),
        ranks_(reinterpret_cast<Rank*>(shared)),
        used_(reinterpret_cast<int32_t*>(ranks_ + args.rank_count)),
        masks_(used_ + 1),
        routes_(masks_ + words_),
        shares_(routes_ + args.experts),
        placed_(shares_ + args.slots),
        firsts_(reinterpret_cast<int16_t*>(placed_ + args.slots / 2)),
        counts_(firsts_ + kWarpSize * words_),
        owners_(counts_ + kWarpSize * words_),
        slots_(owners_ + args.slots),
        gaps_(slots_ + args.slots),
        order_(gaps_ + args.slots) {}

  // Reads the map, once, and does all else that needs no routes. It ends with a barrier.
  __device__ __forceinline__ void Prepare() {
    if (threadIdx.x == 0) *used_ = 0;
    ForEach(args_.rank_count, [&](int rank) { ranks_[rank] = {0, -1}; });
    ForEach(args_.slots, [&](int i) { owners_[i] = -1; });
    __syncthreads();
    ForEach(kWarpSize * words_, [&](int expert) { LayOut(expert); });
    __syncthreads();
    // For now a rank's `turn` starts a list of its replicas, which their shares link.
    ForReplicas([&](int i, int expert) {
      slots_[i] = static_cast<int16_t>(SlotOf(args_, expert, i - firsts_[expert]));
      shares_[i] = atomicExch(&RankOf(i).turn, i);
    });
    ForEach(kWarpSize * words_, [&](int expert) {
      const int word = expert / kWarpSize;
      const int place = ReplicatedBefore(word) + __popc(masks_[word] & LowerLanes());
      if (counts_[expert] > 0) order_[place] = static_cast<int16_t>(expert);
    });
    replicated_ = ReplicatedBefore(words_);
    __syncthreads();
    ForReplicas([&](int i, int expert) { FindGap(i, expert); });
    __syncthreads();
    ForEach(args_.rank_count, [&](int rank) { ranks_[rank].turn = -1; });
    ForEach(args_.experts + args_.slots + args_.slots / 2, [&](int i) { routes_[i] = 0; });
    __syncthreads();
  }

  // By expert, and the caller's to count, as is placed().
  __device__ int32_t* routes() const { return routes_; }
  // Which of placed() counts the expert's routes so far, or -1 if it is not replicated.
  __device__ int CounterOf(int expert) const {
    return expert >= 0 && counts_[expert] > 0 ? firsts_[expert] / 2 : -1;
  }
  __device__ int32_t* placed() const { return placed_; }

  // Comes after the counting, and a barrier. Another must follow.
  __device__ __forceinline__ void Share() const {
    ForEach(args_.experts, [&](int expert) {
      if (counts_[expert] == 0 && firsts_[expert] >= 0)
        atomicAdd(&ranks_[RankOfSlot(args_, firsts_[expert])].load, routes_[expert]);
    });
    ForReplicas([&](int i, int expert) {
      const int32_t share = (routes_[expert] + i - firsts_[expert]) / counts_[expert];
      atomicAdd(shares_ + (gaps_[i] > 0 ? i : ~gaps_[i]), share);
      atomicAdd(&RankOf(i).load, share);
    });
    __syncthreads();
    const int warp = Warp();
#pragma unroll 1
    for (int pass = 0; pass < kSpreadPasses; ++pass) {
#pragma unroll 1
      for (int at = warp; at < replicated_; at += kSpreadingWarps) TakeTurn(order_[at], pass);
    }
    __syncwarp();
#pragma unroll 1
    for (int at = warp + kSpreadingWarps * Lane(); at < replicated_; at += kSpreadingThreads) {
      const int expert = order_[at];
      int32_t sum = 0;
#pragma unroll 1
      for (int i = firsts_[expert], end = End(expert); i < end; ++i) shares_[i] = sum += shares_[i];
    }
  }

  // For the route that has `number` of its expert's before it.
  __device__ __forceinline__ int32_t SlotFor(int expert, int32_t number) const {
    int low = firsts_[expert];
    if (counts_[expert] == 0) return low;
    for (int high = End(expert) - 1; low < high;) {
      const int middle = (low + high) / 2;
      if (number < shares_[middle]) {
        high = middle;
      } else {
        low = middle + 1;
      }
    }
    return slots_[low];
  }

 private:
  // The earliest turn can always be taken, so no wait comes near this.
  static constexpr int kMostPolls = 1 << 22;

  // One word, so that a turn hands both on at once.
  struct alignas(8) Rank {
    int32_t load;
    int32_t turn;  // The latest, as pass * experts + expert.
  };

  // A lane's replica during a turn.
  struct Replica {
    int index;
    volatile uint64_t* rank;  // Null if it takes no part.
    int32_t others;           // Its rank's load, less its share.
  };

  __device__ int End(int expert) const { return firsts_[expert] + counts_[expert]; }
  __device__ Rank& RankOf(int replica) const { return ranks_[RankOfSlot(args_, slots_[replica])]; }

  template <class Body>
  __device__ __forceinline__ void ForReplicas(Body body) const {
    ForEach(args_.slots, [&](int i) {
      if (owners_[i] >= 0) body(i, owners_[i]);
    });
  }

  // Whole warps call this and the next.
  __device__ __forceinline__ void LayOut(int expert) const {
    const int known = min(expert, args_.experts - 1);
    const int32_t slot = SlotOf(args_, known, 0);
    const int32_t count = expert == known ? ReplicasOf(args_, known) : 0;
    const int32_t first = count > 1 ? atomicAdd(used_, count) : 0;
    const bool replicated = count > 1 && first + count <= args_.slots;
    firsts_[expert] = static_cast<int16_t>(replicated ? first : count == 1 ? slot : -1);
    counts_[expert] = static_cast<int16_t>(replicated ? count : 0);
#pragma unroll 1
    for (int i = 0; replicated && i < count; ++i) owners_[first + i] = static_cast<int16_t>(expert);
    const uint32_t mask = __ballot_sync(kAllLanes, replicated);
    if (Lane() == 0) masks_[expert / kWarpSize] = static_cast<int32_t>(mask);
  }

  __device__ __forceinline__ int ReplicatedBefore(int word) const {
    int count = 0;
#pragma unroll 1
    for (int i = Lane(); i < word; i += kWarpSize) count += __popc(masks_[i]);
    return __reduce_add_sync(kAllLanes, count);
  }

  __device__ __forceinline__ void FindGap(int replica, int expert) const {
    int gap = args_.experts;
    int first = replica;
    for (int i = RankOf(replica).turn; i >= 0; i = shares_[i]) {
      const int back = expert - owners_[i];
      gap = min(gap, back > 0 ? back : back + args_.experts);
      first = back == 0 ? min(first, i) : first;
    }
    gaps_[replica] = static_cast<int16_t>(first == replica ? gap : ~first);
  }

  __device__ __forceinline__ Replica Await(int index, int end, int turn) const {
    const int i = min(index, end - 1);
    const bool takes_part = index < end && gaps_[i] > 0;
    const int awaited = takes_part ? turn - gaps_[i] : -1;
    const int32_t share = index < end ? shares_[i] : 0;
    auto* const word = reinterpret_cast<volatile uint64_t*>(&RankOf(i));
    Rank rank;
    int polls = 0;
    do {
      rank = BitsAs<Rank>(uint64_t{*word});
    } while (__any_sync(kAllLanes, rank.turn < awaited) && ++polls < kMostPolls);
    return {index, takes_part ? word : nullptr, rank.load - share};
  }

  __device__ __forceinline__ void Settle(const Replica& replica, int32_t load, int turn) const {
    if (replica.rank == nullptr) return;
    *replica.rank = BitsAs<uint64_t>(Rank{load, turn});
    shares_[replica.index] = load - replica.others;
  }

  __device__ __forceinline__ void TakeTurn(int expert, int pass) const {
    const int turn = pass * args_.experts + expert;
    const int first = firsts_[expert];
    const int end = End(expert);
    const int32_t routes = routes_[expert];
    const bool is_pair = end == first + 2 && gaps_[first + 1] > 0;
    const Replica own = Await(first + Lane(), end, turn);
    // Most are, and the turns are one long chain: so these skip the search and the division.
    if (is_pair) {
      const int32_t sum = routes + own.others + __shfl_xor_sync(kAllLanes, own.others, 1);
      return Settle(own, Clamp(LevelAt(Lane(), sum, 2, pass), own.others, own.others + routes),
                    turn);
    }
    const auto for_replicas = [&](auto body) {
      body(own);
#pragma unroll 1
      for (int more = first + kWarpSize; MOEROUTE_RARELY(more < end); more += kWarpSize)
        body(Await(more + Lane(), end, turn));
    };
    int32_t sum = 0;
    int32_t ranks = 0;
    const auto is_low = [&](const Replica& replica) {
      return replica.rank != nullptr && IsLow(replica.others, sum, ranks);
    };
    for (;;) {
      int32_t low = 0;
      int32_t total = routes;
      for_replicas([&](const Replica& replica) {
        low += __popc(__ballot_sync(kAllLanes, is_low(replica)));
        total += __reduce_add_sync(kAllLanes, is_low(replica) ? replica.others : 0);
      });
      if (low == ranks) break;
      sum = total;
      ranks = low;
    }
    int32_t place = 0;
    for_replicas([&](const Replica& replica) {
      const uint32_t low = __ballot_sync(kAllLanes, is_low(replica));
      const int32_t level = LevelAt(place + __popc(low & LowerLanes()), sum, ranks, pass);
      place += __popc(low);
      Settle(replica, is_low(replica) ? level : replica.others, turn);
    });
  }

  const SpreadArgs& args_;
  int words_;  // Of masks_.
  int replicated_ = 0;
  Rank* ranks_;
  int32_t* used_;   // Of the replicas' tables.
  int32_t* masks_;  // A bit for each expert: whether it is replicated.
  int32_t* routes_;
  int32_t* shares_;  // By replica. In the end each includes those of its expert before it.
  int32_t* placed_;
  // By expert. One that is not replicated has a count of 0, and as `first` its slot, or -1.
  int16_t* firsts_;
  int16_t* counts_;
  // By replica. A gap is how many turns back the one before is on its rank, or ~i where replica i
  // of the same expert is there first.
  int16_t* owners_;
  int16_t* slots_;
  int16_t* gaps_;
  int16_t* order_;  // The replicated experts.
};

}  // namespace moeroute::kernels
