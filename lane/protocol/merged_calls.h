// The calls of a merged lane's owner.
#pragma once

#include "lane/protocol/owner_calls.h"

namespace moeroute::lane {

// One block performs it.
struct ExpectCall {
  static constexpr bool kWaits = false;

  Board* board() const { return &lane.state->board; }
  int64_t bytes() const { return 0; }

  Channel lane;
  Naming naming;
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
    Turn turn = state.turn;
    const Name name = call.naming.Read(state.unnamed + 1);
    const bool posts = team.Any(team.leads() && call.has_plan && lane.Open(turn));
    Expectation& expectation = lane.mailbox->expectation;
    team.deciders().ForEach(posts ? call.sources : 0, [&](int source) {
      expectation.sources[source].Put({call.rows[source], state.sources[source].taken});
    });
    team.Any(false);
    if (!team.leads()) return;
    if (posts) {
      expectation.step.Put(name.step);
      expectation.layer.Put({name.layer, name.named});
      expectation.block_size.Put(call.block_size);
      Fence(Reach::kEverybody);
      lane.Post(turn, call.request);
    }
    turn.open = true;
    state.turn = turn;
    state.live = call.request.rows;
    state.name = name;
    if (!name.named) state.unnamed = name.step;
  };
  team.Run(0, post, [] {}, [](Threads) {});
}

// The wait of a merged lane.
struct MergeCall {
  static constexpr bool kWaits = true;

  Board* board() const { return &lane.state->board; }
  int64_t bytes() const {
    int64_t row_bytes = gathering.tokens.from.row_bytes;
    for (const Gathering::Input& input : gathering.inputs) row_bytes += input.from.row_bytes;
    return output_bytes + row_bytes * gathering.sources.total_rows;
  }
  int64_t longest_wait_ns() const { return lane.source_timeout_ns + lane.timeout_ns; }

  // Writes one of the owner's words in both of a source's rings.
  template <class T>
  MOEROUTE_SHARED void Tell(int source, Word<T> Ring::* word, T value) const {
    const RingPair& rings = gathering.sources.rings[source];
    if (rings.gpu != nullptr) (rings.gpu->*word).Put(value);
    (rings.host->*word).Put(value);
  }

  MOEROUTE_SHARED void Announce(int source, Order order, bool over) const {
    Tell(source, &Ring::awaited,
         Awaited{order.place, order.named, lane.state->sources[source].behind, over});
  }

  // Until a source's entry is found, its pick has the number of the last that was taken, and the
  // place of the ring that it last used.
  MOEROUTE_SHARED Pick Begin(int source, Order order) const {
    const OwnerState::Source known = lane.state->sources[source];
    Tell<uint64_t>(source, &Ring::freed, known.taken);
    Announce(source, order, false);
    return {.number = known.taken, .place = known.place};
  }

  // Reads that ring or, `afar`, the host's, which has every entry's words.
  MOEROUTE_SHARED Pick Look(int source, Pick absent, const Name& name, bool afar) const {
    uint32_t taken = absent.number;
    const Pick pick = gathering.Find(
        source, *gathering.sources.rings[source].Of(absent.on_gpu() && !afar), name, taken);
    if (taken != absent.number) Tell<uint64_t>(source, &Ring::freed, absent.number = taken);
    return pick.outcome == Pick::kAbsent ? absent : pick;
  }

  // The pick is freed when the next wait begins, by when the server and the reply have used it.
  MOEROUTE_SHARED void Record(int source, Pick pick, Order order) const {
    OwnerState::Source& known = lane.state->sources[source];
    const bool absent = pick.outcome == Pick::kAbsent;
    const bool was_behind = known.behind;
    known = {static_cast<uint32_t>(pick.number), static_cast<uint8_t>(absent ? 0 : pick.place),
             absent};
    lane.state->unreplied[source] = pick;
    if (absent || was_behind) Announce(source, order, absent);
    if (gathering.IsMissing(source, pick)) lane.state->counts.missed[source].IncrementNearby();
  }

  Channel lane;
  int64_t output_bytes = 0;
  Gathering gathering;
};

// Fills in each source's pick, until all that have rows are there, the time is up or the owner has
// given up.
template <class Team>
MOEROUTE_SHARED void AwaitSources(const MergeCall& call, const Name& name, bool open, Timer& timer,
                                  Team& team) {
  const Sources& sources = call.gathering.sources;
  Pick* const picks = team.agreed();
  team.deciders().ForEach(sources.count,
                          [&](int source) { picks[source] = call.Begin(source, name.order()); });
  for (bool last = false; open; last = team.Any(timer.Expired())) {
    const bool afar = last || timer.TimeToLookAfar();
    bool waits = false;
    team.deciders().ForEach(sources.count, [&](int source) {
      Pick pick = picks[source];
      if (pick.outcome == Pick::kAbsent) picks[source] = pick = call.Look(source, pick, name, afar);
      waits |= pick.outcome == Pick::kAbsent && sources.rows[source] > 0;
    });
    if (!team.Any(waits) || last) break;
    if (team.Any(afar && call.lane.mailbox->given_up.Load() != 0)) break;
  }
}

template <class Team>
MOEROUTE_SHARED void Perform(const MergeCall& call, Team& team) {
  const Channel& lane = call.lane;
  const Gathering& gathering = call.gathering;
  const int sources = gathering.sources.count;
  const bool has_plan = gathering.row_numbers != nullptr;
  const bool has_tokens = gathering.tokens.to != nullptr;
  Pick* const picks = team.agreed();
  team.Begin();
  Turn turn;
  Name name;
  Answer answer;
  const auto decide = [&] {
    turn = lane.state->turn;
    name = lane.state->name;
    Timer timer(lane.source_timeout_ns != 0 ? lane.source_timeout_ns : lane.timeout_ns);
    // The server finds the entries no sooner than this does, so a later look would be no use, and
    // its route would only slow the experts down.
    if (lane.routes_in_line && team.leads()) {
      answer = lane.Await(turn, false, timer, team);
      if (turn.posted && answer.sequence != turn.sequence) lane.Abandon(turn);
    }
    AwaitSources(call, name, turn.open, timer, team);
    if (!team.leads()) return;
    if (!lane.routes_in_line) {
      if (lane.source_timeout_ns != 0) timer = Timer(lane.timeout_ns);
      answer = lane.Await(turn, gathering.Missing(picks) == 0, timer, team);
    }
    picks[sources] = ServedIf(turn.IsRoutedBy(answer) && gathering.Missing(picks) == 0 &&
                              answer.digest == gathering.Digest(picks));
  };
  const auto record = [&] {
    team.deciders().ForEach(sources,
                            [&](int source) { call.Record(source, picks[source], name.order()); });
    if (!team.leads()) return;
    const uint32_t missing = gathering.Missing(picks);
    lane.state->counts.missing.Put(missing);
    if (has_plan) lane.Close(turn, answer, picks[sources].outcome == Pick::kFound, missing == 0);
    lane.state->turn.open = false;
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

  Board* board() const { return &state->board; }
  int64_t bytes() const { return int64_t{reply.row_bytes} * sources.total_rows; }

  OwnerState* state = nullptr;
  Rows output;
  RingArray reply;
  Sources sources;
};

template <class Team>
MOEROUTE_SHARED void Perform(const ReplyCall& call, Team& team) {
  const Sources& sources = call.sources;
  Pick* const picks = call.state->unreplied.data();
  team.Begin();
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
    if (pick.live > 0 && pick.place != static_cast<uint64_t>(Place::kSameGpu))
      reach = Reach::kEverybody;
  }
  if (!team.Finish(reach)) return;
  MOEROUTE_ROLLED
  for (int source = 0; source < sources.count; ++source) {
    const Pick pick = team.agreed()[source];
    if (pick.outcome == Pick::kFound && pick.live <= sources.rows[source])
      sources.rings[source].Of(pick.on_gpu())->replied.Put(pick.number);
    picks[source] = {};
  }
}

}  // namespace moeroute::lane
