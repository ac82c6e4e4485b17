// The parts of lane/ that no public call reaches on every machine.
#include "lane/client/membership.h"
#include "lane/protocol/inputs.h"
#include "lane/protocol/merged_calls.h"
#include "lane/protocol/version.h"
#include "lane/server/outbox.h"
#include "memory/host.h"
#include "tests/reference/values.h"
#include "tests/support/calls.h"
#include "tests/support/matchers.h"

namespace moeroute::test {
namespace {

using testing::ElementsAre;

// The fields of a Route that has gained an input.
struct Extended {
  kernels::FieldList fields() {
    kernels::FieldList list = lane::FieldsOf(route);
    list.Input("new_ids", new_ids);
    return list;
  }

  Route route = {.logits = MatrixOf(4, Values(8))};
  Tensor new_ids = MatrixOf(2, {3, 1, 0, 2}, DType::kInt32);
};

TEST(LaneInputs, ANewOneIsCheckedAndCarriedFromItsFieldAlone) {
  Extended call;
  const lane::InputShapes shapes = lane::ShapesOf(call.fields());
  const int number = static_cast<int>(std::ranges::count_if(call.fields(), lane::IsRowInput)) - 1;
  const lane::InputChecker checker = {.max_rows = 2};
  const lane::GivenInputs given = OrDie(checker.Check(call.fields(), shapes));
  std::array<int32_t, 4> copy = {};
  lane::Threads().Copy(given.arrays[number], given.rows, shapes[number].row_bytes(),
                       reinterpret_cast<char*>(copy.data()));
  EXPECT_THAT(copy, ElementsAre(3, 1, 0, 2));
  EXPECT_EQ(lane::RingLayout({2, shapes}).inputs[number].row_bytes, 8);
  call.new_ids = {};
  EXPECT_THAT(checker.Check(call.fields(), shapes), IsInvalid("new_ids must be int32 [2, 2]"));
}

TEST(LaneVersion, ChangesWithTheFieldsAndIsCheckedWhenASourceJoins) {
  const uint64_t other = lane::VersionFor(Extended().fields());
  EXPECT_NE(other, lane::LayoutVersion());
  const memory::Shareable ring = OrDie(memory::CreateHost(sizeof(lane::Ring)));
  ring.region.as<lane::Ring>()->spec.version = other;
  EXPECT_THAT(lane::Membership::SpecIn(ring.descriptor),
              IsInvalid(absl::StrFormat("the ring must have version %x, got %x",
                                        lane::LayoutVersion(), other)));
}

TEST(LaneChannel, AStepThatIsRoutedInLineReleasesTheServer) {
  lane::OwnerState state;
  lane::Mailbox mailbox;
  lane::DataHeader header;
  const lane::Channel channel = {
      .state = &state, .mailbox = &mailbox, .header = &header, .routes_in_line = true};
  lane::HostTeam team;
  const auto abandoned_in_a_step = [&](bool answered) {
    Perform(lane::ExpectCall{.lane = channel, .has_plan = true}, team);
    const lane::Answer answer = {static_cast<uint16_t>(mailbox.request.Load().sequence)};
    if (answered) header.answer.Put(answer);
    kernels::RowState row_states = {};
    Perform(lane::MergeCall{.lane = channel, .gathering = {.row_states = &row_states}}, team);
    header.answer.Put(answer);
    return mailbox.abandoned.Load() == answer.sequence + 1U;
  };
  EXPECT_TRUE(abandoned_in_a_step(false));
  EXPECT_FALSE(abandoned_in_a_step(true));
  EXPECT_EQ(mailbox.abandoned.Load(), 0);
}

TEST(Outbox, SendsAgainWhatAFailedLaunchHeld) {
  std::vector<std::optional<lane::Delivery>> unsent(lane::kDeliveriesALaunch + 2);
  uint16_t sequence = 0;
  std::ranges::generate(unsent, [&] { return lane::Delivery{.answer = {sequence++}}; });
  lane::Outbox outbox;
  std::vector<int> sent;
  const auto round = [&](int launches) {
    for (std::optional<lane::Delivery>& one : unsent) outbox.Add(one);
    return outbox.Send([&](std::span<const lane::Delivery> deliveries) {
      if (launches-- == 0) return absl::InternalError("no launch");
      for (const lane::Delivery& delivery : deliveries) sent.push_back(delivery.answer.sequence);
      return absl::OkStatus();
    });
  };
  EXPECT_FALSE(round(0).ok());
  EXPECT_FALSE(round(1).ok());
  EXPECT_OK(round(1));
  EXPECT_OK(round(0));
  EXPECT_THAT(sent, ElementsAre(0, 1, 2, 3, 4, 5, 6, 7, 8, 9));
}

}  // namespace
}  // namespace moeroute::test
