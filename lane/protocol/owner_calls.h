// The calls of any lane's owner: how it posts a request, and takes or discards the answer.
#pragma once

#include "lane/protocol/failures.h"
#include "lane/protocol/team.h"
#include "lane/protocol/timer.h"

namespace moeroute::lane {

// What the owner knows of the last request that it has posted.
struct Posting {
  MOEROUTE_SHARED bool IsRoutedBy(Answer answer) const {
    return answer.sequence == sequence && !outdated() &&
           (answer.verdict == Verdict::kRouted || answer.verdict == Verdict::kRoutedByResident);
  }

  // Whether the answer may be by constants that have been replaced.
  MOEROUTE_SHARED bool outdated() const { return updates != updates_when_posted; }

  uint16_t sequence = 0;  // Of the last request.
  bool open = false;      // A step has begun, and has not been waited for.
  bool posted = false;    // That step has a request.
  bool overdue = false;   // The last request was not answered when its step ended.
  int64_t overdue_since = 0;
  uint32_t updates = 0;  // OwnerState's, when this was read.
  uint32_t updates_when_posted = 0;
};

// It lives on the lane's device, since a graph's replay repeats its calls' arguments.
struct OwnerState {
  // For any thread to read.
  struct Counts {
    Counter served;
    Counter resident;
    Counter fallbacks;
    Counter refused;
    Counter in_line;
    Word<uint64_t> missing;  // A bit for each source that the last step lacked.
    std::array<Counter, kMaxSources> missed;
  };
  struct Source {
    uint32_t taken = 0;
    uint8_t place = 0;  // Of its last entry.
    bool behind = false;
  };

  MOEROUTE_SHARED Posting Current() const {
    Posting posting = last;
    posting.updates = static_cast<uint32_t>(updates.Peek());
    return posting;
  }

  Counts counts;
  Word<uint64_t>
      updates;  // The host counts here each update that the server has, or is paused for.
  Posting last;
  int32_t live = 0;       // The step's rows, for a route that runs here.
  int32_t runs_here = 0;  // Not 0 if it must.

  Name name;
  std::array<Source, kMaxSources> sources;
  Counter unreplied_steps;  // An exchange's.
  std::array<Pick, kMaxSources> unreplied;
  GridScratch scratch;
};

// A lane, as its owner's device addresses it.
struct Channel {
  // Begins a step, and says whether it goes to the server. If so, Post() follows.
  MOEROUTE_SHARED bool Open(Posting& posting) const {
    posting.open = true;
    if (withholds) return posting.posted = false;
    posting.posted = !posting.overdue || header->answer.Load().sequence == posting.sequence;
    if (!posting.posted) Abandon(posting);
    return posting.posted;
  }

  MOEROUTE_SHARED void Post(Posting& posting, Request request) const {
    request.sequence = posting.sequence = NextSequence(posting.sequence);
    // So that it does not match again when the sequence wraps.
    if (posting.overdue) mailbox->abandoned.Put(0);
    posting.overdue = false;
    posting.updates_when_posted = posting.updates;
    if (header_on_gpu) header->request.Put(request);
    mailbox->request.Put(request);
  }

  MOEROUTE_SHARED void Abandon(const Posting& posting) const {
    mailbox->abandoned.Put(uint64_t{posting.sequence} + 1);
  }

  // The answer to the open step or, if that has not come, an earlier one.
  template <class Team>
  MOEROUTE_SHARED Answer Await(const Posting& posting, bool waits, Team& team) const {
    Timer timer(timeout_ns);
    // It is read once more after the time is up, in case this thread was held up itself.
    for (bool last = !waits; posting.posted; last = timer.Expired()) {
      const Answer answer = header->answer.Load();
      if (answer.sequence == posting.sequence || last) return answer;
      if (answer.verdict == Verdict::kBegun) team.AdmitLaterKernels();
    }
    return {};
  }

  // Ends a step. Unless it was `served`, it must run here. `whole` is false if it lacks a source.
  // Returns whether it gets routes.
  MOEROUTE_SHARED bool Close(Posting posting, Answer answer, bool served, bool whole) const {
    const bool answered = posting.posted && answer.sequence == posting.sequence;
    if (posting.posted && !answered) {
      posting.overdue = true;
      posting.overdue_since = Timer::Now();
      if (!whole) Abandon(posting);
    }
    OwnerState::Counts& counts = state->counts;
    bool routed = true;
    if (served) {
      counts.served.IncrementNearby();
      if (answer.verdict == Verdict::kRoutedByResident) counts.resident.IncrementNearby();
    } else if (posting.open && whole &&
               (withholds || (answered && posting.outdated()) ||
                (routes_in_line &&
                 (answered ? answer.verdict != Verdict::kRefused
                           : Timer::Now() - posting.overdue_since < timeout_ns)))) {
      counts.in_line.IncrementNearby();
    } else {
      if (answered && answer.verdict == Verdict::kRefused) counts.refused.IncrementNearby();
      counts.fallbacks.Increment();
      mailbox->fallbacks.Put(counts.fallbacks.Peek());
      // A graph may replay a wait without its submit. The inputs are then an earlier step's.
      routed = posting.open && !(whole && falls_back_to_no_rows);
      if (!routed) state->live = 0;
    }
    posting.open = posting.posted = false;
    state->last = posting;
    state->runs_here = !served;
    return routed;
  }

  OwnerState* state = nullptr;
  Failures* failures = nullptr;
  Mailbox* mailbox = nullptr;
  DataHeader* header = nullptr;
  const char* slot = nullptr;
  char* outputs = nullptr;
  int64_t timeout_ns = 0;

  Reach to_server = Reach::kEverybody;  // For the data buffer.
  bool header_on_gpu = false;
  bool falls_back_to_no_rows = false;
  bool routes_in_line = false;  // It takes an answer that has come, and waits for none.
  bool withholds = false;       // The step is not for the server.
};

struct SubmitCall {
  static constexpr bool kWaits = false;

  struct Copy {
    Rows from;
    char* to = nullptr;
    int32_t row_bytes = 0;
  };

  GridScratch* scratch() const { return &lane.state->scratch; }
  int64_t bytes() const {
    int64_t sum = 0;
    for (int i = 0; i < copy_count; ++i) sum += int64_t{copies[i].row_bytes} * request.rows;
    return sum;
  }

  Channel lane;
  Request request;
  const int32_t* live_rows = nullptr;
  int32_t copy_count = 0;
  // To the owner's own inputs and to the server's.
  std::array<Copy, size_t{2} * kMaxInputs> copies = {};
};

template <class Team>
MOEROUTE_SHARED void Perform(const SubmitCall& call, Team& team) {
  const Channel& lane = call.lane;
  team.Begin();
  Posting posting = lane.state->Current();
  const int32_t live = kernels::LiveRows(call.live_rows, call.request.rows);
  // A late server may still read what this overwrites, but its answer is discarded.
  MOEROUTE_ROLLED
  for (int i = 0; i < call.copy_count; ++i)
    team.threads().Copy(call.copies[i].from, live, call.copies[i].row_bytes, call.copies[i].to);
  if (!team.Finish(call.copy_count > 0 ? lane.to_server : Reach::kNobody)) return;
  Request request = call.request;
  request.live = live;
  if (lane.Open(posting)) lane.Post(posting, request);
  lane.state->last = posting;
  lane.state->live = live;
}

struct WaitCall {
  static constexpr bool kWaits = true;

  GridScratch* scratch() const { return &lane.state->scratch; }
  int64_t bytes() const { return output_bytes; }
  int64_t longest_wait_ns() const { return lane.timeout_ns; }

  Channel lane;
  int64_t output_bytes = 0;
};

// The word in which the deciders say whether a step was served.
MOEROUTE_SHARED Pick ServedIf(bool served) {
  return {.outcome = served ? Pick::kFound : Pick::kAbsent};
}

template <class Team>
MOEROUTE_SHARED void Perform(const WaitCall& call, Team& team) {
  const Channel& lane = call.lane;
  team.Begin();
  Posting posting;
  Answer answer;
  const auto decide = [&] {
    if (!team.leads()) return;
    posting = lane.state->Current();
    answer = lane.Await(posting, true, team);
    team.agreed()[0] = ServedIf(posting.IsRoutedBy(answer));
  };
  const auto record = [&] {
    if (!team.leads()) return;
    lane.Close(posting, answer, posting.IsRoutedBy(answer), true);
    if (MOEROUTE_RARELY(!posting.open)) lane.failures->Record(Failure::kWaitWithoutSubmit, {});
  };
  team.Run(1, decide, record, [&](Threads threads) {
    if (team.agreed()[0].outcome == Pick::kFound)
      threads.CopyBytes(lane.slot, call.output_bytes, lane.outputs);
  });
}

}  // namespace moeroute::lane
