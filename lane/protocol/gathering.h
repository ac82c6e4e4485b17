// Finds a step's entries in the rings and joins their rows, for a merged lane's owner and its
// server.
#pragma once

#include "lane/protocol/ring.h"
#include "lane/protocol/threads.h"

namespace moeroute::lane {

// What a ring has for a step.
struct Pick {
  enum Outcome : uint8_t { kAbsent, kFound, kMismatched };

  MOEROUTE_SHARED bool on_gpu() const {
    return place != static_cast<uint64_t>(RingLocation::kHost);
  }

  uint64_t number : 32 = 0;
  uint64_t live : 17 = 0;  // 0 unless it is found.
  uint64_t inputs : kMaxInputs = 0;
  uint64_t place : 2 = 0;
  uint64_t outcome : 4 = kAbsent;
  uint64_t agreed : 1 = 0;  // Set on a GridScratch.
};

// A merged lane's sources, and their rows in one step.
struct Sources {
  // Calls body(source, its first row, its threads) where `threads` has a part in its rows.
  template <class Body>
  MOEROUTE_SHARED void ForEach(Threads threads, Body body) const {
    MOEROUTE_ROLLED
    for (int32_t source = 0, first = 0; source < count; first += rows[source++]) {
      const Threads share = threads.Share(first, rows[source], total_rows);
      if (!share.idle() && rows[source] > 0) body(source, int64_t{first}, share);
    }
  }

  int32_t count = 0;
  int32_t total_rows = 0;
  std::array<int32_t, kMaxSources> rows = {};
  std::array<RingPair, kMaxSources> rings = {};
};

struct Gathering {
  struct Input {
    RingArray from;
    char* to = nullptr;
    uint32_t bit = 0;
  };

  // Picks the newest entry after `taken` that has this name. It moves `taken` past the entries
  // that nobody will ask for: those before the pick, or else those of earlier steps.
  MOEROUTE_SHARED Pick Find(int source, Ring& ring, const Name& name, uint32_t& taken) const {
    const auto last = static_cast<uint32_t>(ring.sent.last.Load());
    const int32_t waiting = kernels::Clamp(static_cast<int32_t>(last - taken), 0, kRingDepth);
    if (waiting == 0) return {};
    Entry entries[kRingDepth];  // NOLINT(modernize-avoid-c-arrays): a kernel's registers.
    MOEROUTE_UNROLLED
    for (int age = 0; age < kRingDepth; ++age) entries[age] = ring.sent.slot(last - age).Peek();
    // Entries that go back in time can fill a ring, which must not stay full.
    int32_t kept = waiting - (waiting == kRingDepth);
    MOEROUTE_UNROLLED
    for (int age = 0; age < kRingDepth; ++age) {
      if (age >= waiting || !entries[age].name().Is(name)) continue;
      const Pick pick = Judge(entries[age], last - age, sources.rows[source]);
      taken = pick.number - (pick.outcome == Pick::kFound);
      return pick;
    }
    MOEROUTE_UNROLLED
    for (int age = kRingDepth - 1; age >= 0; --age)
      kept -= age == kept - 1 && entries[age].name().order().Before(name.order());
    taken = last - kept;
    return {};
  }

  // A bit for each source whose rows the step lacks.
  MOEROUTE_SHARED uint32_t Missing(const Pick* picks) const {
    uint32_t missing = 0;
    MOEROUTE_ROLLED
    for (int source = 0; source < sources.count; ++source)
      missing |= uint32_t{IsMissing(source, picks[source])} << source;
    return missing;
  }
  // One that has no rows need not send an entry.
  MOEROUTE_SHARED bool IsMissing(int source, Pick pick) const {
    return pick.outcome == Pick::kAbsent ? sources.rows[source] > 0
                                         : pick.outcome == Pick::kMismatched;
  }

  // Tells whether the owner and the server have picked the same entries.
  MOEROUTE_SHARED uint32_t Digest(const Pick* picks) const {
    uint32_t digest = 0;
    MOEROUTE_ROLLED
    for (int source = 0; source < sources.count; ++source) {
      if (sources.rows[source] > 0) digest = digest * 0x9E3779B1 + picks[source].number;
    }
    return digest;
  }

  MOEROUTE_SHARED void TakeInputs(const Pick* picks, Threads threads) const {
    sources.ForEach(threads, [&](int source, int64_t first, Threads share) {
      const Pick pick = picks[source];
      const int32_t rows = sources.rows[source];
      using kernels::RowState;
      const RowState live = pick.inputs & replay_bit ? RowState::kReplayed : RowState::kLive;
      const RowState other = pick.outcome == Pick::kFound ? RowState::kDead : missing_state;
      share.ForEach(rows,
                    [&](int32_t row) { row_states[first + row] = row < pick.live ? live : other; });
      Ring* const ring = sources.rings[source].Of(inputs_on_gpu && pick.on_gpu());
      MOEROUTE_ROLLED
      for (int i = 0; i < input_count; ++i) {
        const Input& input = inputs[i];
        if (input.bit == replay_bit && live != RowState::kReplayed) continue;  // Nothing reads it.
        share.CopyOrFill(input.from.In(ring, pick.number), pick.inputs & input.bit ? pick.live : 0,
                         rows, input.from.row_bytes, input.to + first * input.from.row_bytes);
      }
    });
  }

  MOEROUTE_SHARED void TakeTokens(const Pick* picks, Threads threads) const {
    sources.ForEach(threads, [&](int source, int64_t first, Threads share) {
      const Pick pick = picks[source];
      const RingArray& from = tokens.from;
      share.CopyOrFill(from.In(sources.rings[source].Of(pick.on_gpu()), pick.number), pick.live,
                       sources.rows[source], from.row_bytes, tokens.to + first * from.row_bytes);
    });
  }

  MOEROUTE_SHARED Pick Judge(const Entry& entry, uint32_t number, int32_t rows) const {
    const Entry::Details& details = entry.details;
    const bool fits = details.rows == rows && details.live <= rows &&
                      (details.inputs & refused) == 0 &&
                      (rows == 0 || (details.inputs & required) == required);
    return {number, fits ? details.live : 0U, details.inputs, details.place,
            fits ? Pick::kFound : Pick::kMismatched};
  }

  Sources sources;
  bool inputs_on_gpu = false;  // As in RingSpec.
  uint32_t required = 0;       // The bits of the inputs that the plan needs.
  uint32_t refused = 0;        // Of those that it would ignore.
  uint32_t replay_bit = 0;
  kernels::RowState missing_state = kernels::RowState::kDead;
  int32_t input_count = 0;
  std::array<Input, kMaxInputs> inputs = {};
  kernels::RowState* row_states = nullptr;  // Null for a step without a plan.
  Input tokens;
};

}  // namespace moeroute::lane
