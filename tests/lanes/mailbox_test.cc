// The server's side of a lane, against a client that keeps no rule.
#include <bit>

#include "client/lane.h"
#include "lane/protocol/layout.h"
#include "lane/protocol/version.h"
#include "memory/host.h"
#include "tests/service/raw_client.h"

namespace moeroute::test {
namespace {

using lane::Verdict;

class Mailbox : public testing::Test {
 protected:
  Mailbox() {
    header().version = lane::LayoutVersion();
    request_.set_session_token(client_.token());
    request_.set_mailbox_buffer_id(
        OrDie(client_.Register(mailbox_.descriptor, mailbox_.region.size)));
    request_.set_data_buffer_id(OrDie(client_.Register(data_.descriptor, data_.region.size)));
    request_.add_plan_ids(OrDie(client_.CreatePlan(prototype_)));
    request_.set_max_tokens(4);
    request_.set_timeout_us(5000);
  }

  lane::Mailbox& header() const { return *static_cast<lane::Mailbox*>(mailbox_.region.data.get()); }
  lane::Answer answer() const { return data_.region.as<lane::DataHeader>()->answer.Load(); }
  absl::Status Open() { return client_.Call(&Stub::OpenLane, request_).status(); }

  Verdict Ask(lane::Request request) {
    request.sequence = ++sequence_;
    header().request.Put(request);
    EXPECT_TRUE(Eventually([&] { return answer().sequence == sequence_; }));
    return answer().verdict;
  }

  ServerProcess server_{"cpu"};
  RawClient client_{server_.unix_address};
  const Route prototype_ = {.config = {8, 2}, .logits = MatrixOf(8, {}), .block_size = 2};
  memory::Shareable mailbox_ = OrDie(memory::CreateHost(sizeof(lane::Mailbox) + 64));
  memory::Shareable data_ = OrDie(memory::CreateHost(4096));
  v1::OpenLaneRequest request_;
  uint32_t sequence_ = 0;
};

TEST_F(Mailbox, IsCheckedWhenItsLaneOpens) {
  header().version = 77;
  EXPECT_THAT(Open(), IsInvalid(absl::StrFormat("the mailbox must have version %x, got 4d",
                                                lane::LayoutVersion())));
  header().version = lane::LayoutVersion();
  request_.set_max_tokens(1000);
  EXPECT_THAT(Open(), FailsWith(absl::StatusCode::kOutOfRange,
                                "the lane's data must lie within its buffer (4096 bytes)"));
  request_.set_max_tokens(4);
  request_.add_plan_ids(
      OrDie(client_.CreatePlan(TopkSoftmax{.gating_output = RowOf({0}), .topk = 1})));
  EXPECT_THAT(Open(), IsInvalid("plans must each be of Route, got one of TopkSoftmax"));
}

TEST_F(Mailbox, NonsenseGetsAnErrorAndDisturbsNoOtherLane) {
  ASSERT_OK(Open());
  const Router router = OrDie(Router::Connect(server_.unix_address));
  const Plan<Route> plan = OrDie(router.MakePlan(prototype_));
  const Lane other = OrDie(Lane::Open(router, {plan}, {1, {}, absl::Seconds(10)}));
  Random random(1);
  EXPECT_EQ(Ask({0, 5}), Verdict::kRefused);
  EXPECT_EQ(Ask({1, 1}), Verdict::kRefused);
  for (int turn = 0; turn < 200; ++turn) {
    std::generate_n(static_cast<uint64_t*>(data_.region.data.get()) + 32, 480, std::ref(random));
    EXPECT_EQ(Ask({0, 4, 0xFF, 4}), Verdict::kRouted);
    Ask(std::bit_cast<lane::Request>(random()));
    EXPECT_EQ(ValuesOf(OrDie(other.Run(plan, {.logits = RowOf({0, 0, 1, 0, 2, 0, 0, 0})})).ids),
              (Values{4, 2}));
  }
  EXPECT_EQ(other.stats().served, 200);
}

TEST_F(Mailbox, APausedLaneIsAnsweredButNotRouted) {
  ASSERT_OK(Open());
  header().paused.Put(1);
  EXPECT_EQ(Ask({0, 1}), Verdict::kDeclined);
}

TEST_F(Mailbox, IsUnmappedOnceItsSessionEnds) {
  ASSERT_OK(Open());
  EXPECT_TRUE(client_.HangUp(absl::Seconds(20)));
  EXPECT_EQ(server_.MappedMemfds(), 0);
}

}  // namespace
}  // namespace moeroute::test
