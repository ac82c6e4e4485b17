// What a merged lane's owner shares with one source. lane/README.md has the protocol.
#pragma once

#include <array>

#include "lane/protocol/mailbox.h"
#include "lane/protocol/name.h"

namespace moeroute::lane {

inline constexpr int32_t kRingDepth = 4;

// Where a source writes its entries.
enum class RingLocation : uint8_t { kHost, kPeerGpu, kSameGpu };

// Describes the rows that a source has sent for one step.
struct Entry {
  struct Details {
    uint64_t rows : 17 = 0;
    uint64_t live : 17 = 0;
    uint64_t inputs : kMaxInputs = 0;  // A bit for each that is given.
    uint64_t place : 2 = 0;
    uint64_t layer : Order::kLayerBits = 0;
  };

  MOEROUTE_SHARED Name name() const { return {step, static_cast<int32_t>(details.layer)}; }

  int64_t step = 0;
  Details details;
};

// The step that the owner has last begun to wait for.
struct Awaited {
  MOEROUTE_SHARED Order order() const { return {place}; }

  uint64_t place : Order::kBits = 0;
  uint64_t behind : 1 = 0;   // The last finished step had no entry from this source.
  uint64_t over : 1 = 0;     // That step was this one, or this one will have no reply.
  uint64_t stalled : 1 = 0;  // The owner has been waiting for some source for a while.
  uint64_t overdue : 1 = 0;  // For this one.
};

// What makes an exchange's source slow.
struct Slowness {
  uint32_t time_sliced = 0;   // With the owner, on one GPU.
  uint32_t through_host = 0;  // It cannot reach the ring on the GPU.
};

// An array with a row for each token, or one that a lane does not have.
struct ArrayShape {
  MOEROUTE_SHARED int32_t row_bytes() const { return columns * SizeOf(dtype); }
  bool operator==(const ArrayShape&) const = default;

  DType dtype = DType::kNone;
  int32_t rank = 0;
  int32_t columns = 0;
  int32_t required = 0;
};

using InputShapes = std::array<ArrayShape, kMaxInputs>;

struct RingShape {
  bool operator==(const RingShape&) const = default;

  int32_t max_rows = 0;
  InputShapes inputs;
  ArrayShape tokens;          // An exchange's hidden states.
  int32_t tokens_input = -1;  // The input that is the same array, if a plan has a gate.
};

// What a source learns when it joins.
struct RingSpec {
  using Text = std::array<char, 48>;

  uint64_t version = 0;
  RingShape shape;
  int64_t source_timeout_ns = 0;
  int64_t reply_timeout_ns = 0;
  int64_t sources = 0;
  int32_t only_layer = kNoLayer;  // Of a lane that has one plan.
  int32_t inputs_on_gpu = 0;      // The server reads the ring on the GPU.
  uint64_t gpu_ring_bytes = 0;    // 0 if there is none.
  Text gpu_uuid = {};             // The owner's. Empty for the host.
  Text gpu_context = {};
};

// Its arrays follow it. Entries are numbered from 1, and wrap at 2^32.
struct Ring {
  struct Slot {
    MOEROUTE_SHARED Entry Peek() const { return {step.Peek(), details.Peek()}; }
    MOEROUTE_SHARED void Put(const Entry& entry) {
      step.Put(entry.step);
      details.Put(entry.details);
    }

    Word<int64_t> step;
    Word<Entry::Details> details;
  };

  // All that a kernel of the source writes.
  struct Sent {
    MOEROUTE_SHARED Slot& slot(uint32_t number) { return slots[number % kRingDepth]; }

    Word<uint64_t> last;

    Word<uint64_t> holder;  // Goes up when another source takes the ticket over.
    std::array<Slot, kRingDepth> slots;
  };

  MOEROUTE_SHARED bool IsGivenUp() const {
    const uint64_t after = given_up.Load();
    return after != 0 && after == sent.holder.Load() + 1;
  }

  RingSpec spec;

  // The owner's.
  alignas(kCacheLine) Word<Awaited> awaited;
  Word<uint64_t> freed;    // It has done with the entries up to this one.
  Word<uint64_t> replied;  // The reply array is for this entry.
  // Only in the ring on the host: one more than the holder that the owner no longer waits for.
  Word<uint64_t> given_up;

  // The source's.
  alignas(kCacheLine) Sent sent;
  // These are kept only in the ring on the host.
  alignas(kCacheLine) Counter late;
  Counter overflowed;
  Word<Slowness> slowness;
  uint64_t writer = 0;  // The holder whose host thread is inside a submit.
};

// A source's rings, as one device addresses them. The words of the second are copies.
struct RingPair {
  MOEROUTE_SHARED Ring* Of(bool on_gpu) const { return on_gpu && gpu != nullptr ? gpu : host; }

  Ring* host = nullptr;
  Ring* gpu = nullptr;  // Only an exchange on a GPU has it.
};

// Where an array lies in a ring.
struct RingArray {
  MOEROUTE_SHARED char* In(Ring* ring, uint32_t number) const {
    return reinterpret_cast<char*>(ring) + offset + number % kRingDepth * pitch;
  }

  int64_t offset = 0;
  int64_t pitch = 0;  // From one entry's to the next.
  int32_t row_bytes = 0;
};

struct RingLayout {
  RingLayout() = default;
  explicit RingLayout(const RingShape& shape) {
    const auto add = [&](const ArrayShape& array, int copies) {
      const int64_t room = Padded(int64_t{shape.max_rows} * array.row_bytes());
      bytes += copies * room;
      return RingArray{bytes - copies * room, copies > 1 ? room : 0, array.row_bytes()};
    };
    for (int i = 0; i < kMaxInputs; ++i) inputs[i] = add(shape.inputs[i], kRingDepth);
    servers_bytes = bytes;
    tokens = shape.tokens_input >= 0 ? inputs[shape.tokens_input] : add(shape.tokens, kRingDepth);
    reply = add(shape.tokens, 1);
  }

  static constexpr int64_t Padded(int64_t size) { return (size + 255) / 256 * 256; }

  std::array<RingArray, kMaxInputs> inputs;
  RingArray tokens;
  RingArray reply;
  int64_t servers_bytes = 0;  // A server reads no further.
  int64_t bytes = Padded(sizeof(Ring));
};

}  // namespace moeroute::lane
