// The best of the keys that a row's lanes hold in registers. Each lane sorts its own; then a pick
// is one reduction over the lanes' best.
#pragma once

#include "kernels/cuda/launch.cuh"
#include "kernels/select/select.h"
#include "kernels/select/sorting_network.cuh"

namespace moeroute::kernels {

// A row has kLanes neighbouring lanes. If that is not the whole warp, it has at most as many picks.
template <int kPerLane, int kLanes = kWarpSize, bool kKeepsScores = true>
class LanePicks {
 public:
  struct Picked {
    int lane;
    int index;
    float score;  // If it keeps them.
  };

  static int SharedBytes(int count) {
    return sizeof(Tables) + Room(count) * (sizeof(Record) + sizeof(float));
  }

  // For `count` picks. `shared` is the warp's own.
  __device__ __forceinline__ LanePicks(char* shared, int count)
      : count_(count),
        tables_(*reinterpret_cast<Tables*>(shared)),
        picks_(reinterpret_cast<Record*>(shared + sizeof(Tables)) + FirstLane()),
        terms_(reinterpret_cast<float*>(picks_ - FirstLane() + Room(count)) + FirstLane()) {}

  // Comes first: a lane's values, from its `first` on.
  template <int kSize>
  __device__ __forceinline__ void Store(const float (&scores)[kSize], const int32_t (&keys)[kSize],
                                        int lane, int first) const {
#pragma unroll
    for (int i = 0; i < kSize; i += 4) {
      const int quad = first / 4 + i / 4;
      if constexpr (kKeepsScores)
        tables_.scores[quad][lane] = {scores[i], scores[i + 1], scores[i + 2], scores[i + 3]};
      tables_.keys[quad][lane] = {keys[i], keys[i + 1], keys[i + 2], keys[i + 3]};
    }
  }

  // The best of the lane's keys in order, where other lanes stored them. Loops keep the code short,
  // as fetching it takes longer than running it once.
  __device__ __forceinline__ void SortStored(int32_t (&best)[kLanes]) const {
    const auto sort_run = [&](int first, int32_t (&keys)[kLanes]) {
#pragma unroll
      for (int i = 0; i < kLanes; i += 4) {
        const int4 four = tables_.keys[first / 4 + i / 4][Lane()];
        keys[i] = four.x, keys[i + 1] = four.y, keys[i + 2] = four.z, keys[i + 3] = four.w;
      }
      SortDescending(keys);
    };
    __syncwarp();
    sort_run(0, best);
#pragma unroll 1
    for (int first = kLanes; first < kPerLane; first += kLanes) {
      int32_t run[kLanes];
      sort_run(first, run);
      KeepBest(best, run);
    }
  }

  // `keys` are the best of the lane's in order, and count only if it `offers` them. Enough must
  // count. Of equal keys, the lowest lane's go first.
  template <int kMostWins>
  __device__ __forceinline__ void Pick(const int32_t (&keys)[kMostWins], bool offers) const {
#pragma unroll
    for (int i = 2; i <= kMostWins; ++i)
      tables_.queue[i - 2][Lane()] = i < kMostWins ? keys[i] : kExcluded;
    int32_t offer = offers ? keys[0] : kExcluded;
    int32_t following = keys[1];
    auto next = static_cast<uint32_t>(__cvta_generic_to_shared(&tables_.queue[0][Lane()]));
    auto record = static_cast<uint32_t>(__cvta_generic_to_shared(picks_));
    const uint32_t end = record + count_ * sizeof(Record);
    const uint32_t rivals = LowerLanes() & RowMask();
    int32_t best = RowMax(offer);
    // A fifth of the kernel's instructions are here, and C++ gives half as many again.
    const auto pick = [&] {
      asm volatile(R"({
          .reg .pred holds, wins;
          .reg .b32 holders, lower;
          setp.eq.s32 holds, %0, %3;
          vote.sync.ballot.b32 holders, holds, 0xFFFFFFFF;
          and.b32 lower, holders, %5;
          setp.eq.and.s32 wins, lower, 0, holds;
          selp.b32 %0, %1, %0, wins;
          @wins st.shared.v2.b32 [%4], {%3, holders};
          @wins ld.shared.b32 %1, [%2];
          @wins add.u32 %2, %2, 128;
          })"
                   : "+r"(offer), "+r"(following), "+r"(next)
                   : "r"(best), "r"(record), "r"(rivals)
                   : "memory");
      best = RowMax(offer);
      record += sizeof(Record);
    };
    // Two a turn. For an odd count the last is not used.
#pragma unroll 1
    do {
      pick();
      pick();
    } while (record < end);
    __syncwarp();
  }

  // Where the key of a pick came from.
  __device__ __forceinline__ Picked Find(int slot) const {
    const Record pick = picks_[slot];
    const int lane = LowestBit(pick.holders & RowMask());
    const auto repeats = [&](int earlier) {
      const Record other = picks_[max(earlier, 0)];
      return (earlier >= 0) & (other.key == pick.key) &
             (((other.holders ^ pick.holders) & RowMask()) == 0);
    };
    const bool repeated = repeats(slot - 1);
    uint32_t matches = 0;
    constexpr int kRun = kWholeWarp ? kPerLane : kLanes;
#pragma unroll 1
    for (int first = 0; first < kPerLane; first += kRun) {
      uint32_t in_run = 0;
#pragma unroll
      for (int i = 0; i < kRun; i += 4) {
        const int4 four = tables_.keys[first / 4 + i / 4][lane];
        if (four.x == pick.key) in_run |= 1U << i;
        if (four.y == pick.key) in_run |= 2U << i;
        if (four.z == pick.key) in_run |= 4U << i;
        if (four.w == pick.key) in_run |= 8U << i;
      }
      matches |= in_run << first;
    }
    // A lane's equal keys are picked one after another: skip those that earlier slots took.
    if (MOEROUTE_RARELY(repeated)) {
#pragma unroll 1
      for (int earlier = slot - 1; repeats(earlier); --earlier) matches &= matches - 1;
    }
    // A row that was not stored may have no match.
    const int index = kWholeWarp ? LowestBit(matches) : LowestBit(matches) & (kPerLane - 1);
    const auto* scores =
        reinterpret_cast<const float*>(&tables_.scores[kKeepsScores ? index >> 2 : 0][lane]);
    return {lane % kLanes, index, scores[index & 3]};
  }

  // Adds the picks' scores to `sum`, in order. `score` is that of the pick with this lane's index.
  __device__ __forceinline__ float SumScores(float sum, float score) const {
    terms_[Lane() % kLanes] = Lane() % kLanes < count_ ? score : 0.0F;
    if (MOEROUTE_RARELY(count_ > kWarpSize)) {
#pragma unroll 1
      for (int slot = Lane() + kWarpSize; slot < Room(count_); slot += kWarpSize)
        terms_[slot] = slot < count_ ? Find(slot).score : 0.0F;
    }
    __syncwarp();
    int first = 0;
#pragma unroll 1
    do {
      const float4 a = *reinterpret_cast<const float4*>(terms_ + first);
      const float4 b = *reinterpret_cast<const float4*>(terms_ + first + 4);
      sum = sum + a.x + a.y + a.z + a.w + b.x + b.y + b.z + b.w;
    } while ((first += 8) < count_);
    return sum;
  }

 private:
  static constexpr bool kWholeWarp = kLanes == kWarpSize;
  // So that lanes that store parts of one lane's values use different banks.
  static constexpr int kPitch = kWarpSize + (kWholeWarp ? 0 : kWarpSize / kPerLane);

  struct Tables {
    float4 scores[kKeepsScores ? kPerLane / 4 : 1][kPitch];
    int4 keys[kPerLane / 4][kPitch];
    // Sorted keys after the first two, then kExcluded, then rows that are read ahead but not used.
    int32_t queue[(kWholeWarp ? kPerLane : kLanes) + 1][kWarpSize];
  };
  struct alignas(8) Record {
    int32_t key;
    uint32_t holders;  // The lanes that offered their row's best. The row's lowest won.
  };

  static constexpr int Room(int count) {
    return count <= kWarpSize ? kWarpSize : CeilDiv(count, kWarpSize) * kWarpSize;
  }

  static __device__ __forceinline__ int FirstLane() { return Lane() / kLanes * kLanes; }
  static __device__ __forceinline__ uint32_t RowMask() {
    return kAllLanes >> (kWarpSize - kLanes) << FirstLane();
  }

  static __device__ __forceinline__ int32_t RowMax(int32_t key) {
    if constexpr (kWholeWarp) {
      key = __reduce_max_sync(kAllLanes, key);
    } else {
#pragma unroll
      for (int gap = 1; gap < kLanes; gap *= 2)
        key = max(key, __shfl_xor_sync(kAllLanes, key, gap));
    }
    return key;
  }

  // Quicker than __ffs(), which takes two slow instructions.
  static __device__ __forceinline__ int LowestBit(uint32_t bits) {
    return __popc(~bits & (bits - 1));
  }

  int count_;
  Tables& tables_;
  Record* picks_;
  float* terms_;
};

}  // namespace moeroute::kernels
