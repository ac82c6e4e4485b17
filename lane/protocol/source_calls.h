// The calls of a merged lane's source.
#pragma once

#include "lane/protocol/failures.h"
#include "lane/protocol/team.h"
#include "lane/protocol/timer.h"

namespace moeroute::lane {

// Between a source's host and its device, in host memory.
struct Signals {
  Counter unanswered;
  Word<uint64_t> owner_gone;
};

// A source's rings, as its device addresses them. The host writes it, while no call runs.
struct Attachment {
  MOEROUTE_SHARED Ring& own() const { return *rings.Of(true); }
  // For a spin, which looks only now and then.
  MOEROUTE_SHARED bool OwnerHasGone(Timer& timer) const {
    return timer.TimeToPollHost() && signals->owner_gone.Load() != 0;
  }

  RingPair rings;  // Without the GPU's, unless the source reaches it.
  Signals* signals = nullptr;
  Failures* failures = nullptr;
  uint64_t holder = 0;
  int64_t source_timeout_ns = 0;
  int64_t reply_timeout_ns = 0;
  RingLocation place = RingLocation::kHost;
  bool inputs_on_gpu = false;
};

// It lives on the source's device.
struct SourceState {
  struct LastSubmit {
    Pick pick;  // Absent if it was dropped.
    Name name;
    bool overflowed = false;
    bool unreceived = false;
    bool follows_unreceived = false;  // An earlier step has not been received either.
  };

  Attachment attachment;
  LastSubmit last;
  GridScratch scratch;
};

struct SendCall {
  static constexpr bool kWaits = true;

  struct Copy {
    Rows from;
    RingArray to;
  };

  GridScratch* scratch() const { return &state->scratch; }
  int64_t bytes() const {
    int64_t row_bytes = tokens.to.row_bytes;
    for (const Copy& input : inputs) row_bytes += input.to.row_bytes;
    return row_bytes * rows;
  }
  static int64_t longest_wait_ns() { return 600'000'000'000; }

  // A source may be three steps ahead. The last slot is for when the owner still holds an entry, or
  // the source has gone back to an earlier name.
  static MOEROUTE_SHARED bool HasRoom(Ring& ring, uint32_t last, uint32_t freed, Order awaited,
                                      Order order) {
    const auto used = static_cast<int32_t>(last - freed);
    if (used != kRingDepth - 1) return used < kRingDepth;
    return !awaited.Before(ring.sent.slot(freed + 1).Peek().name().order()) ||
           !ring.sent.slot(last).Peek().name().order().Before(order);
  }

  struct Reservation {
    SourceState::LastSubmit submit;
    bool held = false;  // The ticket still is.
  };

  // Finds the next slot, or drops the step. A full ring is waited for, but not twice running.
  MOEROUTE_SHARED Reservation Reserve(const Attachment& attachment) const {
    Ring& ring = attachment.own();
    const SourceState::LastSubmit before = state->last;
    const auto last = static_cast<uint32_t>(ring.sent.last.Peek());
    uint64_t holder = ring.sent.holder.Peek();
    Awaited awaited = ring.awaited.Peek();
    auto freed = static_cast<uint32_t>(ring.freed.Peek());
    const auto live = static_cast<uint64_t>(kernels::LiveRows(live_rows, rows));
    const Name name = step_name.Read();
    bool late = false;
    bool room = false;
    Timer timer(attachment.source_timeout_ns);
    for (bool over = before.overflowed; holder == attachment.holder;) {
      late = awaited.behind && name.order().Before(awaited.order());
      room = !late && HasRoom(ring, last, freed, awaited.order(), name.order());
      if (late || room || over) break;
      over = timer.Expired() || attachment.OwnerHasGone(timer);
      holder = ring.sent.holder.Peek();
      awaited = ring.awaited.Peek();
      freed = static_cast<uint32_t>(ring.freed.Peek());
    }
    const auto place = static_cast<uint64_t>(attachment.place);
    Reservation reservation = {.held = holder == attachment.holder};
    SourceState::LastSubmit& submit = reservation.submit;
    if (room) submit.pick = {last + 1, live, given, place, Pick::kFound};
    submit.name = name;
    submit.overflowed = !late && !room;
    submit.unreceived = true;
    submit.follows_unreceived =
        before.follows_unreceived || (before.unreceived && !before.name.Is(name));
    return reservation;
  }

  // Describes the entry, or counts its loss.
  MOEROUTE_SHARED void Record(const Attachment& attachment, const Reservation& reservation) const {
    const SourceState::LastSubmit& submit = state->last = reservation.submit;
    const Pick pick = reservation.submit.pick;
    if (!reservation.held) return;
    if (pick.outcome == Pick::kFound) {
      const Name& name = reservation.submit.name;
      attachment.own()
          .sent.slot(pick.number)
          .Put({name.step,
                {static_cast<uint64_t>(rows), pick.live, given, pick.place,
                 static_cast<uint64_t>(name.layer)}});
      return;
    }
    Ring& on_host = *attachment.rings.host;
    (submit.overflowed ? on_host.overflowed : on_host.late).Increment();
  }

  SourceState* state = nullptr;
  NameRef step_name;
  int32_t rows = 0;
  const int32_t* live_rows = nullptr;
  uint32_t given = 0;  // The bits of `inputs`.
  int32_t input_count = 0;
  std::array<Copy, kMaxInputs> inputs = {};
  Copy tokens;
};

template <class Team>
MOEROUTE_SHARED void Perform(const SendCall& call, Team& team) {
  const Attachment attachment = call.state->attachment;
  team.Begin();
  Ring& ring = attachment.own();
  const bool has_tokens = call.tokens.from.data != nullptr;
  SendCall::Reservation reservation;
  const auto decide = [&] {
    if (team.leads()) team.agreed()[0] = (reservation = call.Reserve(attachment)).submit.pick;
  };
  const auto record = [&] {
    if (team.leads()) call.Record(attachment, reservation);
  };
  const auto write = [&](const SendCall::Copy& array, Ring* into, Threads threads) {
    const Pick pick = team.agreed()[0];
    if (threads.idle()) return;
    threads.Copy(array.from, pick.live, array.to.row_bytes, array.to.In(into, pick.number));
  };
  const auto write_all = [&](Threads threads) {
    if (has_tokens) write(call.tokens, &ring, threads.Most(call.input_count > 0));
    MOEROUTE_ROLLED
    for (int i = 0; i < call.input_count; ++i)
      write(call.inputs[i], attachment.rings.Of(attachment.inputs_on_gpu), threads.Few(has_tokens));
  };
  if (!team.Run(1, decide, record, write_all)) return;

  const Pick pick = team.agreed()[0];
  const bool stays_on_gpu = attachment.place == RingLocation::kSameGpu &&
                            (attachment.inputs_on_gpu || call.input_count == 0);
  if (!team.Finish(stays_on_gpu ? Reach::kThisGpu : Reach::kEverybody)) return;
  if (pick.outcome != Pick::kFound) return;
  ring.sent.last.Put(pick.number);
  if (attachment.rings.gpu == nullptr) return;
  Ring::Sent& copy = attachment.rings.host->sent;
  copy.slot(pick.number).Put(ring.sent.slot(pick.number).Peek());

  Fence(Reach::kEverybody);
  copy.last.Put(pick.number);
}

struct ReceiveCall {
  static constexpr bool kWaits = true;

  GridScratch* scratch() const { return &state->scratch; }
  int64_t bytes() const { return int64_t{reply.row_bytes} * rows; }
  static int64_t longest_wait_ns() { return 1'800'000'000'000; }

  // Says whether the reply array is for that entry.
  MOEROUTE_SHARED bool AwaitReply(const Attachment& attachment, uint32_t number,
                                  Order order) const {
    const Ring& ring = attachment.own();
    Timer timer(attachment.reply_timeout_ns);
    // The word is read once more after each reason to stop, since a reply comes before any.
    for (bool last = false;;) {
      const auto freed = static_cast<uint32_t>(ring.freed.Peek());
      const Awaited awaited = ring.awaited.Peek();
      const uint64_t holder = ring.sent.holder.Peek();
      if (ring.replied.Load() == number) return holder == attachment.holder;
      if (last) return false;
      bool expired = timer.Expired();
      // The time that the owner waits for other sources does not count.
      if (awaited.stalled)
        expired = !timer.Extend(attachment.reply_timeout_ns,
                                2 * attachment.reply_timeout_ns + attachment.source_timeout_ns);
      last = static_cast<int32_t>(freed - number) >= 0 || holder != attachment.holder ||
             (awaited.over && awaited.order().Same(order)) || expired ||
             attachment.OwnerHasGone(timer);
    }
  }

  SourceState* state = nullptr;
  RingArray reply;
  int32_t rows = 0;
  char* output = nullptr;
  int32_t sources = 1;  // The lane's.
  bool latest = false;  // It is for the last submit, even if an earlier one has not been received.
};

template <class Team>
MOEROUTE_SHARED void Perform(const ReceiveCall& call, Team& team) {
  const Attachment attachment = call.state->attachment;
  team.Begin();
  SourceState::LastSubmit last;
  const auto is_ambiguous = [&] { return last.follows_unreceived && !call.latest; };
  const auto decide = [&] {
    if (!team.leads()) return;
    last = call.state->last;
    const bool answered = call.rows > 0 && last.unreceived && !is_ambiguous() &&
                          last.pick.outcome == Pick::kFound && last.pick.live <= call.rows &&
                          call.AwaitReply(attachment, last.pick.number, last.name.order());
    team.agreed()[0] = answered ? last.pick : Pick();
  };
  const auto record = [&] {
    if (!team.leads()) return;
    if (is_ambiguous()) return attachment.failures->Record(Failure::kSkippedReceive, last.name);
    call.state->last.unreceived = call.state->last.follows_unreceived = false;
    if (team.agreed()[0].outcome == Pick::kFound || call.rows == 0) return;
    attachment.signals->unanswered.Increment();
    attachment.failures->Record(
        attachment.signals->owner_gone.Load() != 0 ? Failure::kOwnerHasGone : Failure::kNoReply,
        last.name);
  };
  const char* const reply = call.reply.In(&attachment.own(), 0);
  team.Run(1, decide, record, [&](Threads threads) {
    const Pick pick = team.agreed()[0];
    threads.CopyOrFill(
        reply, pick.live, call.rows, call.reply.row_bytes, call.output,
        pick.outcome == Pick::kFound ? Threads::Filler::kZero : Threads::Filler::kNan);
  });
}

}  // namespace moeroute::lane
