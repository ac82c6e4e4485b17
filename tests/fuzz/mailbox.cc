// An input is a choice of lane, and then writes to its memory. The server polls after each.
#include <bit>

#include "lane/protocol/version.h"
#include "lane/server/served_lane.h"
#include "tests/fuzz/rig.h"
#include "tests/fuzz/targets.h"
#include "tests/reference/values.h"

namespace moeroute::test {
namespace {

struct Write {
  uint32_t region;  // The mailbox, the data, or a ring.
  uint32_t offset;
  uint64_t value;
};

const lane::Layout::Plans& Plans() {
  static const auto kPlans = [] {
    const Tensor logits = MatrixOf(8, {});
    lane::Layout::Plans plans;
    for (const Route& route :
         {Route{.config = {8, 2, 4, 2},
                .logits = logits,
                .bias = VectorOf(Values(8)),
                .block_size = 4},
          Route{.config = {.num_experts = 8,
                           .topk = 2,
                           .scoring_func = ScoringFunc::kSqrtSoftplus,
                           .hash_routing = true},
                .logits = logits,
                .ids_dtype = DType::kInt64,
                .input_ids = VectorOf({}, DType::kInt64),
                .tid2eid = MatrixOf(2, {0, 7, 3, 1}, DType::kInt32),
                .ep_size = 2,
                .dispatch_layout = true},
          Route{.config = {8, 3},
                .logits = logits,
                .logical_to_physical_map = MatrixOf(1, {8, 7, 6, 5, 4, 3, 2, 1}, DType::kInt32),
                .logical_replica_count = VectorOf(Values(8, 1), DType::kInt32),
                .num_physical_experts = 9,
                .record_load = true,
                .num_shared_experts = 1,
                .block_size = 2},
          Route{.config = {8, 2}, .logits = logits, .ep_size = 2, .balanced = true},
          Route{.config = {8, 2},
                .block_size = 4,
                .hidden_states = MatrixOf(16, {}),
                .gate_weight = MatrixOf(16, Values(128, 1))},
          Route{.config = {8, 2},
                .logits = logits,
                .ep_size = 2,
                .logical_to_physical_map = MatrixOf(
                    2, {0, 8, 1, -1, 2, -1, 3, -1, 4, -1, 5, -1, 6, -1, 7, -1}, DType::kInt32),
                .logical_replica_count = VectorOf({2, 1, 1, 1, 1, 1, 1, 1}, DType::kInt32),
                .num_physical_experts = 10,
                .replica_choice = ReplicaChoice::kLeastLoaded},
          Route{.config = {8, 2}, .logits = logits, .replay_ids = MatrixOf(2, {}, DType::kInt32)},
          Route{.config = {8, 2}, .logits = logits, .ep_size = 2, .dispatch_plan = true}}) {
      plans.push_back(OrDie(kernels::Plan::Create(route, nullptr)));
    }
    return plans;
  }();
  return kPlans;
}

bool Run(std::string_view input) {
  static auto& metrics = *new server::Metrics;
  const int sources = Take<uint8_t>(input) % 3;
  lane::ServedLane::Details details;
  // A merged lane takes all but the last.
  details.layout = OrDie(
      lane::Layout::Create({Plans().begin(), Plans().end() - (sources > 0 ? 1 : 0)}, 4, sources));
  for (const std::shared_ptr<kernels::Plan>& plan : details.layout.plans()) {
    const auto counter = metrics.load.ForLane("", *plan, std::ssize(details.tallies), {});
    details.tallies.push_back(server::Load::TallyOf(counter));
    details.held.push_back(counter);
  }
  details.mailbox = HeapBuffer(details.layout.mailbox_bytes())->region;
  details.data = HeapBuffer(details.layout.bytes())->region;
  details.mailbox.as<lane::Mailbox>()->version = lane::LayoutVersion();
  std::vector regions = {details.mailbox, details.data};
  const lane::RingLayout ring(details.layout.ring_shape());
  for (int i = 0; i < sources; ++i)
    regions.push_back(details.rings.emplace_back(HeapBuffer(ring.servers_bytes)->region));
  const auto lane = OrDie(lane::ServedLane::Open(std::move(details)));
  bool accepted = false;
  while (!input.empty()) {
    const auto write = Take<Write>(input);
    const memory::Region& region = regions[write.region % regions.size()];
    region.as<uint64_t>()[write.offset % region.size / sizeof(uint64_t)] = write.value;
    accepted |= lane->Poll().served &&
                regions[1].as<lane::DataHeader>()->answer.Load().verdict == lane::Verdict::kRouted;
  }
  return accepted;
}

std::vector<std::string> Seeds() {
  using lane::Expectation;
  using lane::Ring;
  constexpr uint32_t kExpected = offsetof(lane::Mailbox, expectation);
  constexpr uint32_t kSent = offsetof(Ring, sent);
  constexpr uint32_t kFirstEntry = kSent + offsetof(Ring::Sent, slots) + sizeof(Ring::Slot);
  const auto word = [](auto value) { return std::bit_cast<uint64_t>(value); };
  std::vector<std::string> seeds;
  for (const char sources : {0, 1, 2}) {
    for (uint32_t plan = 0; plan + 1 < Plans().size(); ++plan) {
      const auto request = [&](uint16_t sequence) -> Write {
        return {0, offsetof(lane::Mailbox, request),
                word(lane::Request{plan, 3, 0xFF, 3, sequence})};
      };
      std::vector<Write> writes = {{1, lane::Layout::kInputsOffset, 3},
                                   {1, lane::Layout::kInputsOffset + 256, 0x7FC00000}};
      if (sources > 0) {
        writes.insert(writes.end(), {{0, kExpected + offsetof(Expectation, sources),
                                      word(Expectation::Source{3, 0})},
                                     {2, kFirstEntry + offsetof(Ring::Slot, details),
                                      word(lane::Entry::Details{3, 3, 0xFF})},
                                     {2, kSent + offsetof(Ring::Sent, last), 1}});
      }
      writes.insert(writes.end(), {request(1), request(2)});
      seeds.push_back(sources + std::string(reinterpret_cast<const char*>(writes.data()),
                                            writes.size() * sizeof(Write)));
    }
  }
  return seeds;
}

}  // namespace

FuzzTarget Mailboxes() { return {Run, Seeds}; }

}  // namespace moeroute::test
