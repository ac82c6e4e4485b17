// The best of the keys that a warp holds in registers. Each lane sorts its own; then a pick is one
// reduction over the lanes' best.
#pragma once

#include "kernels/cuda/launch.cuh"
#include "kernels/select/select.h"
#include "kernels/select/sorting_network.cuh"

namespace moeroute::kernels {

// A warp's own, in shared memory.
template <int kPerLane>
class LanePicks {
 public:
  struct Picked {
    int lane;
    int index;
    float score;
  };

  // Comes first. Sorts `keys`.
  __device__ __forceinline__ void Offer(const float (&scores)[kPerLane],
                                        int32_t (&keys)[kPerLane]) {
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kPerLane; i += 4) {
      scores_[i / 4][Lane()] = {scores[i], scores[i + 1], scores[i + 2], scores[i + 3]};
      keys_[i / 4][Lane()] = {keys[i], keys[i + 1], keys[i + 2], keys[i + 3]};
    }
    SortDescending(keys);
#pragma unroll
    for (int i = 1; i <= kPerLane; ++i) queue_[i - 1][Lane()] = i < kPerLane ? keys[i] : kExcluded;
  }

  // `offer` is the lane's best key, or kExcluded to withdraw all its keys. At least `count` keys
  // must be left. Of equal keys, the lowest lane's go first.
  __device__ __forceinline__ void Pick(int32_t offer, int count) {
    const int32_t* next = &queue_[0][Lane()];
    int32_t best = __reduce_max_sync(kAllLanes, offer);
    const auto pick = [&](int slot) {
      const int32_t following = *next;
      const uint32_t holders = __ballot_sync(kAllLanes, offer == best);
      const bool mine = (holders & (LowerLanes() | 1U << Lane())) == 1U << Lane();
      const int32_t offered = std::exchange(offer, mine ? following : offer);
      best = __reduce_max_sync(kAllLanes, offer);
      if (mine) {
        picks_[slot] = {offered, Lane()};
        next += kWarpSize;
      }
    };
    // Two a turn. For an odd count the last is not used.
    int slot = 0;
#pragma unroll 1
    do {
      pick(slot++);
      pick(slot++);
    } while (slot < count);
    __syncwarp();
  }

  // Where the key of a pick came from. Lanes below Pick()'s count must each ask for their own
  // number, and the others for 0.
  __device__ __forceinline__ Picked Find(int slot) const {
    const Record pick = picks_[slot];
    const Record previous = picks_[max(slot - 1, 0)];
    uint32_t matches = 0;
#pragma unroll
    for (int i = 0; i < kPerLane; i += 4) {
      const int4 four = keys_[i / 4][pick.lane];
      matches |= ((four.x == pick.key ? 1U : 0) | (four.y == pick.key ? 2U : 0) |
                  (four.z == pick.key ? 4U : 0) | (four.w == pick.key ? 8U : 0))
                 << i;
    }
    // A lane's equal keys are picked one after another: skip those that earlier slots took.
    const uint32_t repeats = __ballot_sync(
        kAllLanes, slot > 0 && pick.key == previous.key && pick.lane == previous.lane);
    if (MOEROUTE_RARELY(repeats != 0)) {
#pragma unroll 1
      for (int earlier = slot; (repeats >> earlier & 1) != 0; --earlier) matches &= matches - 1;
    }
    const int index = __popc(~matches & (matches - 1));
    return {pick.lane, index,
            reinterpret_cast<const float*>(&scores_[index >> 2][pick.lane])[index & 3]};
  }

  // Adds the values of the first `count` lanes to `sum`, in order. The other lanes pass 0.
  __device__ __forceinline__ float SumInOrder(float sum, float value, int count) {
    terms_[Lane()] = value;
    __syncwarp();
    int first = 0;
#pragma unroll 1
    do {
      const float4 a = *reinterpret_cast<const float4*>(terms_ + first);
      const float4 b = *reinterpret_cast<const float4*>(terms_ + first + 4);
      sum = sum + a.x + a.y + a.z + a.w + b.x + b.y + b.z + b.w;
    } while ((first += 8) < count);
    return sum;
  }

 private:
  struct alignas(8) Record {
    int32_t key;
    int32_t lane;
  };

  float4 scores_[kPerLane / 4][kWarpSize];  // As offered.
  int4 keys_[kPerLane / 4][kWarpSize];
  // Sorted keys after the first, then kExcluded, then a row that is read ahead but not used.
  int32_t queue_[kPerLane + 1][kWarpSize];
  Record picks_[kWarpSize];
  alignas(16) float terms_[kWarpSize];
};

}  // namespace moeroute::kernels
