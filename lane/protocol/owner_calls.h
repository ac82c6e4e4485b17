// The calls of any lane's owner: how it posts a request, and takes or discards the answer.
#pragma once

#include "lane/protocol/team.h"
#include "lane/protocol/timer.h"

namespace moeroute::lane {

// The owner's side of the mailbox.
struct Turn {
  MOEROUTE_SHARED bool IsRoutedBy(Answer answer) const {
    return answer.sequence == sequence &&
           (answer.verdict == Verdict::kRouted || answer.verdict == Verdict::kRoutedByResident);
  }

  uint16_t sequence = 0;  // Of the last request.
  bool open = false;      // A step has begun, and has not been waited for.
  bool posted = false;    // That step has a request.
  bool overdue = false;   // The last request was not answered when its step ended.
  int64_t overdue_since = 0;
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

  Counts counts;
  Turn turn;
  int32_t live = 0;       // The step's rows, for a route that runs here.
  int32_t runs_here = 0;  // Not 0 if it must.
  int64_t unnamed = 0;    // The steps without a name.
  Name name;
  std::array<Source, kMaxSources> sources;
  std::array<Pick, kMaxSources> unreplied;
  Board board;
};

// A lane, as its owner's device addresses it.
struct Channel {
  // Begins a step, and says whether it goes to the server. If so, Post() follows.
  MOEROUTE_SHARED bool Open(Turn& turn) const {
    turn.open = true;
    if (withholds) return turn.posted = false;
    turn.posted = !turn.overdue || header->answer.Load().sequence == turn.sequence;
    if (!turn.posted) Abandon(turn);
    return turn.posted;
  }

  MOEROUTE_SHARED void Post(Turn& turn, Request request) const {
    request.sequence = turn.sequence = NextSequence(turn.sequence);
    // So that it does not match again when the sequence wraps.
    if (turn.overdue) mailbox->abandoned.Put(0);
    turn.overdue = false;
    if (header_on_gpu) header->request.Put(request);
    mailbox->request.Put(request);
  }

  MOEROUTE_SHARED void Abandon(const Turn& turn) const {
    mailbox->abandoned.Put(uint64_t{turn.sequence} + 1);
  }

  // The answer to the open step or, if that has not come, an earlier one.
  template <class Team>
  MOEROUTE_SHARED Answer Await(const Turn& turn, bool waits, Timer& timer, Team& team) const {
    // It is read once more after the time is up, in case this thread was held up itself.
    for (bool last = !waits; turn.posted; last = timer.Expired()) {
      const Answer answer = header->answer.Load();
      if (answer.sequence == turn.sequence || last) return answer;
      if (answer.verdict == Verdict::kBegun) team.AdmitLaterKernels();
    }
    return {};
  }

  // Ends a step. Unless it was `served`, it must run here. `whole` is false if it lacks a source.
  MOEROUTE_SHARED void Close(Turn turn, Answer answer, bool served, bool whole) const {
    const bool answered = turn.posted && answer.sequence == turn.sequence;
    if (turn.posted && !answered) {
      turn.overdue = true;
      turn.overdue_since = Timer::Now();
      if (!whole) Abandon(turn);
    }
    OwnerState::Counts& counts = state->counts;
    if (served) {
      counts.served.IncrementNearby();
      if (answer.verdict == Verdict::kRoutedByResident) counts.resident.IncrementNearby();
    } else if (turn.open && whole &&
               (withholds ||
                (routes_in_line && (answered ? answer.verdict != Verdict::kRefused
                                             : Timer::Now() - turn.overdue_since < timeout_ns)))) {
      counts.in_line.IncrementNearby();
    } else {
      if (answered && answer.verdict == Verdict::kRefused) counts.refused.IncrementNearby();
      counts.fallbacks.Increment();
      mailbox->fallbacks.Put(counts.fallbacks.Peek());
      // A graph may replay a wait without its submit. The inputs are then an earlier step's.
      if (!turn.open || (whole && falls_back_to_no_rows)) state->live = 0;
    }
    turn.open = turn.posted = false;
    state->turn = turn;
    state->runs_here = !served;
  }

  OwnerState* state = nullptr;
  Mailbox* mailbox = nullptr;
  DataHeader* header = nullptr;
  const char* slot = nullptr;
  char* outputs = nullptr;
  int64_t timeout_ns = 0;
  int64_t source_timeout_ns = 0;        // Unless the sources and the server share `timeout_ns`.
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

  Board* board() const { return &lane.state->board; }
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
  Turn turn = lane.state->turn;
  const int32_t live = kernels::LiveRows(call.live_rows, call.request.rows);
  // A late server may still read what this overwrites, but its answer is discarded.
  MOEROUTE_ROLLED
  for (int i = 0; i < call.copy_count; ++i)
    team.threads().Copy(call.copies[i].from, live, call.copies[i].row_bytes, call.copies[i].to);
  if (!team.Finish(call.copy_count > 0 ? lane.to_server : Reach::kNobody)) return;
  Request request = call.request;
  request.live = live;
  if (lane.Open(turn)) lane.Post(turn, request);
  lane.state->turn = turn;
  lane.state->live = live;
}

struct WaitCall {
  static constexpr bool kWaits = true;

  Board* board() const { return &lane.state->board; }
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
  Turn turn;
  Answer answer;
  const auto decide = [&] {
    if (!team.leads()) return;
    turn = lane.state->turn;
    Timer timer(lane.timeout_ns);
    answer = lane.Await(turn, true, timer, team);
    team.agreed()[0] = ServedIf(turn.IsRoutedBy(answer));
  };
  const auto record = [&] {
    if (team.leads()) lane.Close(turn, answer, turn.IsRoutedBy(answer), true);
  };
  team.Run(1, decide, record, [&](Threads threads) {
    if (team.agreed()[0].outcome == Pick::kFound)
      threads.CopyBytes(lane.slot, call.output_bytes, lane.outputs);
  });
}

}  // namespace moeroute::lane
