// Finds the largest of an array of keys on the CPU. Included once for each instruction set, after
// vector_math-inl.h. Every array must have room for a whole vector at its last element.

// The two largest keys; equal ones count twice.
HWY_INLINE std::pair<int32_t, int32_t> BestTwo(const int32_t* keys, int count) {
  const Int none = hn::Set(kInts, kExcluded);
  Int best = none;
  Int second = none;
  for (int i = 0; i < count; i += kLanes) {
    Int key = hn::LoadU(kInts, keys + i);
    if (i + kLanes > count) key = IfThenElse(hn::FirstN(kInts, count - i), key, none);
    second = Max(second, Min(best, key));
    best = Max(best, key);
  }
  const Int top = hn::MaxOfLanes(kInts, best);
  const auto holds_top = Eq(best, top);
  const int32_t runner_up = hn::ReduceMax(kInts, IfThenElse(holds_top, second, best));
  return {hn::GetLane(top), hn::CountTrue(kInts, holds_top) > 1 ? hn::GetLane(top) : runner_up};
}

// Lowers each key to at most `cap`.
HWY_INLINE void CapKeys(int32_t* keys, int count, int32_t cap) {
  int i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    hn::StoreU(Min(hn::LoadU(kInts, keys + i), hn::Set(kInts, cap)), kInts, keys + i);
  }
  for (; i < count; ++i) keys[i] = std::min(keys[i], cap);
}

// ranks[i] = how many keys come before key i: the larger ones, and equal ones at a lower index.
HWY_INLINE void RankByCounting(const int32_t* keys, int count, int32_t* ranks) {
  for (int first = 0; first < count; first += kLanes) {
    const Int mine = hn::LoadU(kInts, keys + first);
    const Int index = hn::Iota(kInts, first);
    Int rank = hn::Zero(kInts);
    for (int other = 0; other < count; ++other) {
      const Int key = hn::Set(kInts, keys[other]);
      const auto before =
          hn::Or(Lt(mine, key), hn::And(Eq(mine, key), Lt(hn::Set(kInts, other), index)));
      rank = Sub(rank, hn::VecFromMask(kInts, before));
    }
    hn::StoreU(rank, kInts, ranks + first);
  }
}

inline constexpr int kMostToCount = 64;  // Beyond this many keys, sorting is quicker than counting.

// A key that at least `k` keys reach, if there are that many candidates. The keys are folded into
// about 2k columns, and the k-th largest of the columns' maxima is such a key.
HWY_INLINE int32_t LowerBound(const int32_t* keys, int padded_count, int k) {
  const int width = std::min(padded_count, CeilDiv(2 * k, kLanes) * kLanes);
  Int bound = hn::Set(kInts, kKeyOfMinusInfinity);
  if (width > kMostToCount) return hn::GetLane(bound);
  alignas(64) std::array<int32_t, kMostToCount> maxima;
  for (int column = 0; column < width; column += kLanes) {
    Int largest = hn::Load(kInts, keys + column);
    for (int i = column + width; i < padded_count; i += width) {
      largest = Max(largest, hn::Load(kInts, keys + i));
    }
    hn::Store(largest, kInts, &maxima[column]);
  }
  for (int column = 0; column < width; column += kLanes) {
    const Int mine = hn::Load(kInts, &maxima[column]);
    Int smaller = hn::Zero(kInts);
    for (int other = 0; other < width; ++other) {
      smaller = Sub(smaller, hn::VecFromMask(kInts, Lt(hn::Set(kInts, maxima[other]), mine)));
    }
    bound = Max(bound, IfThenElse(Lt(hn::Set(kInts, width - k), smaller), bound, mine));
  }
  return hn::ReduceMax(kInts, bound);
}

// Writes the indices of the best `k` keys to `picks`, best first. False if fewer are candidates.
// `picks` needs room for every key.
HWY_INLINE bool PickTopKeys(const int32_t* keys, int padded_count, int k, int32_t* picks) {
  const Int floor = hn::Set(kInts, LowerBound(keys, padded_count, k) - 1);
  int count = 0;
  for (int i = 0; i < padded_count; i += kLanes) {
    const auto reaches = Lt(floor, hn::Load(kInts, keys + i));
    hn::StoreU(hn::Compress(hn::Iota(kInts, i), reaches), kInts, picks + count);
    count += static_cast<int>(hn::CountTrue(kInts, reaches));
  }
  if (count < k) return false;
  if (count > kMostToCount) {
    std::partial_sort(picks, picks + k, picks + count, [keys](int32_t a, int32_t b) {
      return keys[a] != keys[b] ? keys[a] > keys[b] : a < b;
    });
    return true;
  }
  alignas(64) std::array<int32_t, kMostToCount> indices;
  alignas(64) std::array<int32_t, kMostToCount> finalists = {};
  alignas(64) std::array<int32_t, kMostToCount> ranks;
  for (int i = 0; i < count; ++i) {
    indices[i] = picks[i];
    finalists[i] = keys[picks[i]];
  }
  RankByCounting(finalists.data(), count, ranks.data());
  for (int i = 0; i < count; ++i) picks[ranks[i]] = indices[i];
  return true;
}
