// Finds the largest of an array of keys on the CPU. Included once for each instruction set, after
// vector_math-inl.h. Every array must have room for a whole vector at its last element.
//
// Loops run over whole vectors, so that their lengths seldom depend on the keys.

HWY_INLINE int Padded(int count) { return (count + kLanes - 1) & -kLanes; }

// The two largest keys of each of `runs` runs of `size`; equal ones count twice. `best` and
// `second` need room for `runs` + 1 vectors.
HWY_INLINE void BestTwoOfEach(const int32_t* keys, int runs, int size, int32_t* best,
                              int32_t* second) {
  const Int none = hn::Set(kInts, kExcluded);
  const int whole = (size - 1) & -kLanes;
  const auto in_last = hn::FirstN(kInts, size - whole);
  for (int run = 0; run < runs; ++run, keys += size) {
    Int largest = IfThenElse(in_last, hn::LoadU(kInts, keys + whole), none);
    Int next = none;
    for (int i = 0; i < whole; i += kLanes) {
      const Int key = hn::LoadU(kInts, keys + i);
      next = Max(next, Min(largest, key));
      largest = Max(largest, key);
    }
    hn::Store(largest, kInts, best + run * kLanes);
    hn::Store(next, kInts, second + run * kLanes);
  }
#if HWY_TARGET != HWY_SCALAR
  // Merges neighbouring lanes until each run has one.
  for (int lanes = kLanes; lanes > 1; lanes /= 2) {
    const int count = runs * lanes;
    for (int i = 0; i < count; i += 2 * kLanes) {
      const int other = i + kLanes < count ? i + kLanes : i;
      const auto halves = [&](const int32_t* from) {
        const Int low = hn::Load(kInts, from + i);
        const Int high = hn::Load(kInts, from + other);
        return std::array{hn::ConcatEven(kInts, high, low), hn::ConcatOdd(kInts, high, low)};
      };
      const auto [a, b] = halves(best);
      const auto [c, d] = halves(second);
      hn::Store(Max(a, b), kInts, best + i / 2);
      hn::Store(Max(Min(a, b), Max(c, d)), kInts, second + i / 2);
    }
  }
#endif
}

// Adds one in the lanes where a < b.
HWY_INLINE Int CountIfLess(Int count, Int a, Int b) {
#if HWY_TARGET <= HWY_AVX3
  return hn::MaskedAddOr(count, Lt(a, b), count, hn::Set(kInts, 1));
#else
  return Sub(count, hn::VecFromMask(kInts, Lt(a, b)));
#endif
}

// For the vector of keys at `first`, how many of `count` keys come before each: the larger ones,
// and equal ones at a lower index. The rank of kExcluded is unspecified.
HWY_INLINE Int RanksOf(const int32_t* keys, int first, int count) {
  const Int mine = hn::LoadU(kInts, keys + first);
  const Int lower = Sub(mine, hn::Set(kInts, 1));
  const Int index = hn::Iota(kInts, first);
  Int other_index = hn::Zero(kInts);
  Int rank = hn::Zero(kInts);
#pragma GCC unroll 4
  for (int other = 0; other < count; ++other) {
    rank = CountIfLess(rank, IfThenElse(Lt(other_index, index), lower, mine),
                       hn::Set(kInts, keys[other]));
    other_index = Add(other_index, hn::Set(kInts, 1));
  }
  return rank;
}

inline constexpr int kMostToCount = 64;  // Beyond this many keys, sorting is quicker than counting.

// A key that at least `k` keys reach, if there are that many candidates. The keys are folded into
// about 2k columns, and the k-th largest of the columns' maxima is such a key.
HWY_INLINE Int LowerBound(const int32_t* keys, int padded_count, int k) {
  const int width = std::min(padded_count, Padded(2 * k));
  Int bound = hn::Set(kInts, kKeyOfMinusInfinity);
  if (width > kMostToCount) return bound;
  alignas(64) std::array<int32_t, kMostToCount> maxima;
  for (int column = 0; column < width; column += kLanes) {
    Int largest = hn::Load(kInts, keys + column);
    for (int i = column + width; i < padded_count; i += width)
      largest = Max(largest, hn::Load(kInts, keys + i));
    hn::Store(largest, kInts, &maxima[column]);
  }
  for (int column = 0; column < width; column += kLanes) {
    const Int mine = hn::Load(kInts, &maxima[column]);
    Int smaller = hn::Zero(kInts);
    for (int first = 0; first < width; first += kLanes) {
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i)
        smaller = CountIfLess(smaller, hn::Set(kInts, maxima[first + i]), mine);
    }
    bound = Max(bound, IfThenElse(Lt(hn::Set(kInts, width - k), smaller), bound, mine));
  }
  return hn::MaxOfLanes(kInts, bound);
}

// Writes the indices of the best `k` keys to `picks`, best first. False if fewer are candidates.
// `picks` needs room for every key.
HWY_INLINE bool PickTopKeys(const int32_t* keys, int padded_count, int k, int32_t* picks) {
  const Int floor = Sub(LowerBound(keys, padded_count, k), hn::Set(kInts, 1));
  int count = 0;
  Int index = hn::Iota(kInts, 0);
  for (int i = 0; i < padded_count; i += kLanes, index = Add(index, hn::Set(kInts, kLanes))) {
    const auto reaches = Lt(floor, hn::Load(kInts, keys + i));
    hn::StoreU(hn::Compress(index, reaches), kInts, picks + count);
    count += static_cast<int>(hn::CountTrue(kInts, reaches));
  }
  if (count < k) return false;
  if (count > kMostToCount) {
    std::partial_sort(picks, picks + k, picks + count, [keys](int32_t a, int32_t b) {
      return keys[a] != keys[b] ? keys[a] > keys[b] : a < b;
    });
    return true;
  }
  const int padded = Padded(count);
  alignas(64) std::array<int32_t, kMostToCount> indices;
  alignas(64) std::array<int32_t, kMostToCount> finalists;
  alignas(64) std::array<int32_t, kMostToCount> ranks;
  for (int i = 0; i < padded; i += kLanes) {
    const auto real = hn::FirstN(kInts, count - i);
    index = hn::IfThenElseZero(real, hn::Load(kInts, picks + i));
    hn::Store(index, kInts, &indices[i]);
    hn::Store(IfThenElse(real, hn::GatherIndex(kInts, keys, index), floor), kInts, &finalists[i]);
  }
  for (int i = 0; i < padded; i += kLanes)
    hn::Store(RanksOf(finalists.data(), i, padded), kInts, &ranks[i]);
#pragma GCC unroll 8
  for (int i = 0; i < padded; ++i) picks[ranks[i]] = indices[i];
  return true;
}
