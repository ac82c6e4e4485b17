// The calls of a merged lane's owner.
#pragma once

#include "lane/protocol/owner_calls.h"

namespace moeroute::lane {

// One block performs it.
struct ExpectCall {
  static constexpr bool kWaits = false;

  GridScratch* scratch() const { return &lane.state->scratch; }
  int64_t bytes() const { return 0; }

  Channel lane;
  NameRef name;
  bool has_plan = false;
  Request request;
  BlockSize block_size;
  int32_t sources = 0;
  std::array<int32_t, kMaxSources> rows = {};
};

template <class Team>
MOEROUTE_SHARED void Perform(const ExpectCall& call, Team& team) {
  const Channel& lane = call.lane;
  OwnerState& state = *lane.state;
  team.Begin();
  const auto post = [&] {
    Posting posting = state.Current();
    const Name name = call.name.Read();
    const bool posts = team.Any(team.leads() && call.has_plan && lane.Open(posting));
    Expectation& expectation = lane.mailbox->expectation;
    team.deciders().ForEach(posts ? call.sources : 0, [&](int source) {
      expectation.sources[source].Put({call.rows[source], state.sources[source].taken});
    });
    team.Any(false);
    if (!team.leads()) return;
    if (posts) {
      expectation.step.Put(name.step);
      expectation.layer.Put(name.layer);
      expectation.block_size.Put(call.block_size);
      Fence(Reach::kEverybody);
      lane.Post(posting, call.request);
    }
    posting.open = true;
    state.last = posting;
    state.live = call.request.rows;
    state.name = name;
  };
  team.Run(0, post, [] {}, [](Threads) {});
}

// The wait of a merged lane.
struct MergeCall {
  static constexpr bool kWaits = true;

  GridScratch* scratch() const { return &lane.state->scratch; }
  int64_t bytes() const {
    int64_t row_bytes = gathering.tokens.from.row_bytes;
    for (const Gathering::Input& input : gathering.inputs) row_bytes += input.from.row_bytes;
    return output_bytes + row_bytes * gathering.sources.total_rows;
  }
  int64_t longest_wait_ns() const { return source_timeout_ns + lane.timeout_ns; }

  // Writes one of the owner's words in both of a source's rings.
  template <class T>
  MOEROUTE_SHARED void Tell(int source, Word<T> Ring::* word, T value) const {
    const RingPair& rings = gathering.sources.rings[source];
    if (rings.gpu != nullptr) (rings.gpu->*word).Put(value);
    (rings.host->*word).Put(value);
  }

  MOEROUTE_SHARED void Announce(int source, Order order, Awaited news = {}) const {
    news.place = order.place;
    news.behind = lane.state->sources[source].behind;
    Tell(source, &Ring::awaited, news);
  }

  // Until a source's entry is found, its pick has the number of the last that was taken, and the
  // place of the ring that it last used.
  MOEROUTE_SHARED Pick Begin(int source, Order order) const {
    const OwnerState::Source known = lane.state->sources[source];
    Tell<uint64_t>(source, &Ring::freed, known.taken);
    Announce(source, order);
    return {.number = known.taken, .place = known.place};
  }

  // Reads that ring or, `on_host`, the host's, which has every entry's words.
  MOEROUTE_SHARED Pick Look(int source, Pick absent, const Name& name, bool on_host) const {
    uint32_t taken = absent.number;
    const Pick pick = gathering.Find(
        source, *gathering.sources.rings[source].Of(absent.on_gpu() && !on_host), name, taken);
    if (taken != absent.number) Tell<uint64_t>(source, &Ring::freed, absent.number = taken);
    return pick.outcome == Pick::kAbsent ? absent : pick;
  }

  // The pick is freed when the next wait begins, by when the server and the reply have used it.
  MOEROUTE_SHARED void Record(int source, Pick pick, Order order, bool is_invalid) const {
    OwnerState::Source& known = lane.state->sources[source];
    const bool absent = pick.outcome == Pick::kAbsent;
    const bool was_behind = known.behind;
    known = {static_cast<uint32_t>(pick.number), static_cast<uint8_t>(absent ? 0 : pick.place),
             absent};
    lane.state->unreplied[source] = is_invalid ? Pick() : pick;
    const bool over = is_invalid || pick.outcome != Pick::kFound;
    if (over || was_behind) Announce(source, order, {.over = over});
    if (gathering.IsMissing(source, pick)) lane.state->counts.missed[source].IncrementNearby();
  }

  MOEROUTE_SHARED void Fail(const Pick* picks, const Name& name, uint32_t missing) const {
    uint32_t mismatched = 0;
    MOEROUTE_ROLLED
    for (int source = 0; source < gathering.sources.count; ++source)
      mismatched |= uint32_t{picks[source].outcome == Pick::kMismatched} << source;
    lane.failures->Record(mismatched != 0 ? Failure::kSourceMismatches : Failure::kSourceIsLate,
                          name, mismatched != 0 ? mismatched : missing);
  }

  Channel lane;
  int64_t source_timeout_ns = 0;
  int64_t output_bytes = 0;
  Gathering gathering;
};

// After so long the sources are told that the owner is waiting, so that those that have sent their
// rows do not time out before it does.
inline constexpr int64_t kNsUntilStalled = 400'000;

// Fills in each source's pick, until the time is up or all that are waited for are there.
template <class Team>
MOEROUTE_SHARED void AwaitSources(const MergeCall& call, const Name& name, bool open, Team& team) {
  const Sources& sources = call.gathering.sources;
  Pick* const picks = team.agreed();
  team.deciders().ForEach(sources.count,
                          [&](int source) { picks[source] = call.Begin(source, name.order()); });
  Timer timer(call.source_timeout_ns);
  uint32_t given_up = 0;
  bool stalled = false;
  for (bool last = false; open; last = team.Any(timer.Expired())) {
    const bool on_host = last || timer.TimeToPollHost();
    stalled |= on_host && timer.elapsed_ns() > kNsUntilStalled;
    bool waits = false;
    team.deciders().ForEach(sources.count, [&](int source) {
      Pick pick = picks[source];
      if (pick.outcome == Pick::kAbsent)
        picks[source] = pick = call.Look(source, pick, name, on_host);
      const bool absent = pick.outcome == Pick::kAbsent && sources.rows[source] > 0;
      if (on_host && absent)
        given_up |= uint32_t{sources.rings[source].host->IsGivenUp()} << source;
      if (on_host && stalled)
        call.Announce(source, name.order(), {.stalled = 1, .overdue = absent});
      waits |= absent && (given_up >> source & 1) == 0;
    });
    if (!team.Any(waits) || last) break;
  }
  team.deciders().ForEach(stalled ? sources.count : 0,
                          [&](int source) { call.Announce(source, name.order()); });
}

template <class Team>
MOEROUTE_SHARED void Perform(const MergeCall& call, Team& team) {
  const Channel& lane = call.lane;
  const Gathering& gathering = call.gathering;
  const int sources = gathering.sources.count;
  const bool has_plan = gathering.row_states != nullptr;
  const bool has_tokens = gathering.tokens.to != nullptr;
  Pick* const picks = team.agreed();
  team.Begin();
  Posting posting;
  Name name;
  Answer answer;
  const auto decide = [&] {
    posting = lane.state->Current();
    name = lane.state->name;
    // The server finds the entries no sooner than this does, so a later look would be no use, and
    // its route would only slow the experts down.
    if (lane.routes_in_line && team.leads()) {
      answer = lane.Await(posting, false, team);
      if (posting.posted && answer.sequence != posting.sequence) lane.Abandon(posting);
    }
    AwaitSources(call, name, posting.open, team);
    if (!team.leads()) return;
    if (!lane.routes_in_line) answer = lane.Await(posting, gathering.Missing(picks) == 0, team);
    picks[sources] = ServedIf(posting.IsRoutedBy(answer) && gathering.Missing(picks) == 0 &&
                              answer.digest == gathering.Digest(picks));
  };
  const auto record = [&] {
    bool is_invalid = false;
    if (team.leads()) {
      const uint32_t missing = gathering.Missing(picks);
      lane.state->counts.missing.Put(missing);
      if (has_plan)
        is_invalid =
            !lane.Close(posting, answer, picks[sources].outcome == Pick::kFound, missing == 0);
      lane.state->last.open = false;
      if (has_tokens) lane.state->unreplied_steps.IncrementNearby();
      if (missing != 0 && gathering.missing_state == kernels::RowState::kLost)
        call.Fail(picks, name, missing);
    }
    // The output of a step without routes is no reply.
    is_invalid = team.Any(is_invalid);
    team.deciders().ForEach(
        sources, [&](int source) { call.Record(source, picks[source], name.order(), is_invalid); });
  };
  team.Run(sources + 1, decide, record, [&](Threads threads) {
    if (const Threads few = threads.Few(has_tokens); has_plan && !few.idle()) {
      if (picks[sources].outcome == Pick::kFound) {
        few.CopyBytes(lane.slot, call.output_bytes, lane.outputs);
      } else {
        gathering.TakeInputs(picks, few);
      }
    }
    if (const Threads most = threads.Most(has_plan); has_tokens && !most.idle())
      gathering.TakeTokens(picks, most);
  });
}

struct ReplyCall {
  static constexpr bool kWaits = false;

  GridScratch* scratch() const { return &state->scratch; }
  int64_t bytes() const { return int64_t{reply.row_bytes} * sources.total_rows; }

  OwnerState* state = nullptr;
  Failures* failures = nullptr;
  bool latest = false;  // It is for the last step, even if an earlier one has had none.
  Rows output;
  RingArray reply;
  Sources sources;
};

template <class Team>
MOEROUTE_SHARED void Perform(const ReplyCall& call, Team& team) {
  const Sources& sources = call.sources;
  Pick* const picks = call.state->unreplied.data();
  team.Begin();
  const bool is_ambiguous = !call.latest && call.state->unreplied_steps.Peek() > 1;
  sources.ForEach(team.threads(), [&](int source, int64_t first, Threads share) {
    const Pick pick = picks[source];
    const Rows rows = {call.output.data + first * call.output.stride_bytes,
                       call.output.stride_bytes};
    // A graph may replay a reply behind a wait with other row counts.
    if (pick.live > sources.rows[source]) return;
    share.Copy(rows, pick.live, call.reply.row_bytes,
               call.reply.In(sources.rings[source].Of(pick.on_gpu()), 0));
  });
  Reach reach = Reach::kThisGpu;
  MOEROUTE_ROLLED
  for (int source = 0; team.leads() && source < sources.count; ++source) {
    // After a kernel's fence they would be far again.
    const Pick pick = team.agreed()[source] = picks[source];
    if (pick.live > 0 && pick.place != static_cast<uint64_t>(RingLocation::kSameGpu))
      reach = Reach::kEverybody;
  }
  if (!team.Finish(reach)) return;
  if (MOEROUTE_RARELY(is_ambiguous))
    return call.failures->Record(Failure::kSkippedReply, call.state->name);
  call.state->unreplied_steps.Put(0);
  MOEROUTE_ROLLED
  for (int source = 0; source < sources.count; ++source) {
    const Pick pick = team.agreed()[source];
    if (pick.outcome == Pick::kFound && pick.live <= sources.rows[source])
      sources.rings[source].Of(pick.on_gpu())->replied.Put(pick.number);
    picks[source] = {};
  }
}

}  // namespace moeroute::lane
