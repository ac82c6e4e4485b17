// What a lane's owner and its server share. lane/README.md has the protocol.
#pragma once

#include <array>
#include <cstdint>

#include "lane/protocol/word.h"

namespace moeroute::lane {

inline constexpr int kMaxSources = 32;
inline constexpr int kMaxInputs = 8;  // Arrays with a row for each token.
// A resident kernel reads `paused` when it starts, and takes no request later than this.
inline constexpr int64_t kResidentLifeNs = 1'000'000;

// Only one request is open at a time, so few bits tell it from its neighbours.
inline constexpr int kSequenceBits = 12;

constexpr uint16_t NextSequence(uint32_t sequence) { return (sequence + 1) % (1 << kSequenceBits); }

// One word, so that posting it needs no fence of its own.
struct Request {
  // Equal for requests whose tensors lie alike.
  MOEROUTE_SHARED uint64_t shape() const {
    return kernels::BitsAs<uint64_t>(Request{plan, rows, inputs});
  }

  uint64_t plan : 10 = 0;
  uint64_t rows : 17 = 0;
  uint64_t inputs : kMaxInputs = 0;  // A bit for each optional one that is given.
  uint64_t live : 17 = 0;
  uint64_t sequence : kSequenceBits = 0;
};

enum class Verdict : uint16_t {
  kRouted,
  kRoutedByResident,
  kDeclined,  // The server's plans may be out of date, or a source's entry does not match.
  kRefused,   // The request made no sense, or running it failed.
  kBegun,     // A resident kernel has begun the request after this one.
};

struct Answer {
  uint16_t sequence = 0;
  Verdict verdict = Verdict::kDeclined;
  uint32_t digest = 0;  // Of the entries that were routed.
};

// A merged step's own, if it is given one.
struct BlockSize {
  bool operator==(const BlockSize&) const = default;

  int32_t given = 0;
  int32_t size = 0;
};

// The rest of a merged lane's request, written before it.
struct Expectation {
  struct Source {
    int32_t rows;
    uint32_t taken;  // Its entries up to this one were for earlier steps.
  };

  Word<int64_t> step;
  Word<int64_t> layer;
  Word<BlockSize> block_size;
  std::array<Word<Source>, kMaxSources> sources;
};

// In host memory, where the server polls it. The ledger follows it: for each plan, a word for each
// id, with the routes there that the owner has counted.
struct Mailbox {
  uint64_t version = 0;
  uint64_t owner_counts = 0;  // Not 0 if the ledger has every step, and so the server counts none.
  alignas(kCacheLine) Word<Request> request;
  Word<uint64_t> abandoned;  // One more than the request whose sources are no longer awaited.
  Word<uint64_t> paused;     // Not 0 while the server must not route.
  Word<uint64_t> fallbacks;  // For the server's metrics.

  alignas(kCacheLine) Expectation expectation;
  alignas(kCacheLine) Word<uint64_t> fallbacks_seen;  // By this server or an earlier one.
};

inline Word<uint64_t>* LedgerOf(Mailbox* mailbox) {
  return reinterpret_cast<Word<uint64_t>*>(mailbox + 1);
}

// The start of a lane's data buffer. The inputs and the answer slot follow it.
struct DataHeader {
  alignas(kCacheLine) Word<Answer> answer;
  // On a GPU, a copy for a resident kernel. It is put before the mailbox's.
  alignas(kCacheLine) Word<Request> request;
};

}  // namespace moeroute::lane
