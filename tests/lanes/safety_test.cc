// With default settings, a step that lacks something never looks whole, and the next one works.
#include <thread>

#include "tests/lanes/exchange.h"
#include "tests/support/graph.h"

namespace moeroute::test {
namespace {

using enum absl::StatusCode;
using testing::ElementsAre;

constexpr absl::Duration kShort = absl::Milliseconds(50);

LaneOptions Merging(int64_t sources, absl::Duration source_timeout = absl::Seconds(10)) {
  return {.max_tokens = 40,
          .timeout = absl::Seconds(10),
          .sources = sources,
          .source_timeout = source_timeout};
}

// A source on the host, on a thread of its own, since a GPU that waits must not be needed for it.
class HostSource {
 public:
  HostSource(const LaneSource& source, int64_t first, int64_t end, absl::Duration work)
      : thread_([=, this] {
          for (int64_t step = first; step < end; ++step) {
            absl::SleepFor(work);
            const Tensor tokens =
                MatrixOf(64, Values(128, static_cast<double>(step + 1)), DType::kBfloat16);
            const Tensor output = MatrixOf(64, Values(128), DType::kBfloat16);
            CHECK_OK(source.Submit({}, tokens, {step, 0}));
            answered_ +=
                source.Receive(output).ok() && ValuesOf(output) == ValuesOf(tokens) ? 1 : 0;
          }
        }) {}

  int Answered() {
    thread_.join();
    return answered_;
  }

 private:
  int answered_ = 0;
  std::jthread thread_;
};

// Gives each source's two rows back, and says which were missing.
std::vector<int64_t> Echo(const Lane& lane, int64_t step, Stream stream) {
  CHECK_OK(lane.Expect(std::nullopt, std::vector<int64_t>(lane.stats().missed_steps.size(), 2),
                       {step, 0}, stream));
  CHECK_OK(lane.Reply(OrDie(lane.Wait(stream)).hidden_states, stream));
  CHECK_OK(lane.Check(stream));
  return lane.stats().missing_sources;
}

TEST_P(Lanes, RefuseAStepWithoutAName) {
  const Merged merged = MERGED_WITH(Merging(1));
  EXPECT_THAT(merged.lane.Expect(plan_, std::array{int64_t{1}}, {}),
              IsInvalid("step must be given"));
  EXPECT_THAT(merged.sources[0].Submit(Inputs(1), {}, {}), IsInvalid("step must be given"));
}

TEST_P(Lanes, WaitForASourceThatIsSlowerThanTheServerMayBe) {
  const LaneOptions defaults = {.max_tokens = 2, .sources = 1, .hidden_size = 64};
  const Exchange exchange = EXCHANGE(defaults);
  HostSource source(exchange.sources[0], 0, 20, 2 * defaults.timeout);
  for (int step = 0; step < 20; ++step)
    EXPECT_THAT(Echo(exchange.lane, step, stream_.get()), testing::IsEmpty());
  EXPECT_EQ(source.Answered(), 20);
}

TEST_P(Lanes, FailAStepThatLacksASource) {
  Merged merged = MERGED_WITH(Merging(2, kShort));
  const std::vector batches = {Inputs(2), Inputs(3)};
  for (const int step : {0, 2}) {
    merged.Send(0, batches[0], {step});
    if (step == 2) merged.Send(1, Inputs(4), {step});
    ASSERT_OK(merged.lane.Expect(plan_, Merged::RowsOf(batches), {step}, stream_.get()));
    const absl::StatusOr<Route::Outputs> outputs = merged.lane.Wait(stream_.get());
    absl::Status status = outputs.status();
    EXPECT_TRUE(device().is_cuda() || !status.ok());
    status.Update(merged.lane.Check(stream_.get()));
    EXPECT_THAT(
        status,
        FailsWith(kDeadlineExceeded,
                  step == 0 ? "step 0, layer 0 lacks source 1, which sent no rows"
                            : "step 2, layer 0 lacks source 1, which sent another row count"));
    if (outputs.ok()) {
      EXPECT_EQ(merged.Difference(*outputs, {batches[0], Lost(batches[1])}), "");
    }
    EXPECT_OK(merged.lane.Check(stream_.get()));

    for (const int source : {0, 1}) merged.Send(source, batches[source], {step + 1});
    EXPECT_EQ(merged.Receive(batches, {step + 1}), "");
  }
}

TEST_P(Lanes, ReportAGraphsFailuresAtTheNextCallThatIsNotCaptured) {
  if (!device().is_cuda()) GTEST_SKIP() << "needs a lane on a GPU: the host has no graphs";
  Merged merged = MERGED_WITH(Merging(1, kShort));
  const std::vector batches = {Inputs(2)};
  Route::Outputs outputs;
  const auto step = [&] {
    CHECK_OK(merged.lane.Expect(plan_, Merged::RowsOf(batches), {0}, stream_.get()));
    outputs = OrDie(merged.lane.Wait(stream_.get()));
  };
  const Graph graph(stream_.get(), step);
  for (int replay = 0; replay < 2; ++replay) graph.Replay();
  EXPECT_EQ(merged.Difference(outputs, {Lost(batches[0])}), "");
  const Graph another(stream_.get(), step);
  EXPECT_THAT(merged.lane.Expect(plan_, Merged::RowsOf(batches), {1}, stream_.get()),
              FailsWith(kDeadlineExceeded, "2 calls have failed. The last: step 0"));
  merged.Send(0, batches[0], {1});
  EXPECT_EQ(merged.Receive(batches, {1}), "");
  merged.lane.Close();
}

TEST_P(Lanes, NeverReplyWithTheOutputOfAStepThatHadNoRoutes) {
  LaneOptions options = Carrying(1, kShort);
  options.on_timeout = OnTimeout::kInvalid;
  options.reply_timeout = absl::Minutes(10);
  Exchange exchange = EXCHANGE(options);
  StopServer();
  // On a GPU the lane routes in line until the server has been late for the whole time-out.
  int64_t step = 0;
  EXPECT_TRUE(Eventually([&] {
    const Route batch = Inputs(2);
    exchange.Submit(0, batch, {++step});
    const bool was_routed = exchange.Wait({batch}, {step}).empty();
    exchange.Reply();
    if (was_routed) {
      EXPECT_TRUE(exchange.ReceivesItsRows(0));
    } else {
      EXPECT_THAT(exchange.Failure(0), FailsWith(kDeadlineExceeded, "has no reply"));
    }
    return !was_routed;
  }));
}

TEST_P(Lanes, AnswerAHealthySourceAfterWaitingOutADeadOne) {
  LaneOptions options = Carrying(2, absl::Seconds(1));
  options.reply_timeout = options.source_timeout / 2;
  const Exchange exchange = EXCHANGE(options);
  HostSource healthy(exchange.sources[0], 0, 1, absl::ZeroDuration());
  EXPECT_THAT(Echo(exchange.lane, 0, stream_.get()), ElementsAre(1));
  EXPECT_EQ(healthy.Answered(), 1);
}

TEST_P(Lanes, GiveUpOnlyOnTheSourceThatHasGoneAndOnlyUntilItIsBack) {
  LaneOptions options = Carrying(2, kPatient);
  options.source_timeout = absl::Minutes(10);
  for (const std::optional<int64_t> named : {std::optional<int64_t>(1), std::optional<int64_t>()}) {
    Exchange exchange = EXCHANGE(options);
    HostSource healthy(exchange.sources[0], 0, 12, absl::Milliseconds(6));
    std::optional<HostSource> other(std::in_place, exchange.sources[1], 0, 1, absl::ZeroDuration());
    EXPECT_THAT(Echo(exchange.lane, 0, stream_.get()), testing::IsEmpty());
    other.reset();
    exchange.sources[1].Close();
    for (int step = 1; step < 10; ++step) {
      ASSERT_OK(exchange.lane.GiveUp(named));
      EXPECT_THAT(Echo(exchange.lane, step, stream_.get()), ElementsAre(1));
    }
    const LaneSource back = OrDie(LaneSource::Join(router_, OrDie(exchange.lane.Ticket(1))));
    const Tensor tokens = exchange.Tokens(2);
    ASSERT_OK(back.Submit({}, tokens, {10, 0}));
    EXPECT_THAT(Echo(exchange.lane, 10, stream_.get()), testing::IsEmpty());
    EXPECT_OK(back.Receive(tokens));
    other.emplace(back, 11, 12, kShort);
    EXPECT_THAT(Echo(exchange.lane, 11, stream_.get()), testing::IsEmpty());
    EXPECT_EQ(healthy.Answered(), 12);
  }
  EXPECT_THAT(Open({*plan_}, options).GiveUp(2), IsInvalid("below the lane's sources (2), got 2"));
}

TEST_P(Lanes, RefuseAReceiveOrAReplyThatMayMeanAnEarlierStep) {
  Exchange exchange = EXCHANGE(Carrying(1, kPatient));
  const Route batch = Inputs(2);
  for (const int step : {0, 1}) {
    exchange.Submit(0, batch, {step});
    EXPECT_EQ(exchange.Wait({batch}, {step}), "");
  }
  EXPECT_THAT(exchange.TryReply(),
              FailsWith(kFailedPrecondition, "before an earlier step had its reply"));
  exchange.Reply(/*latest=*/true);
  EXPECT_THAT(exchange.Failure(0),
              FailsWith(kFailedPrecondition, "before an earlier step was received"));
  EXPECT_TRUE(exchange.ReceivesItsRows(0, /*latest=*/true));

  exchange.Submit(0, batch, {2});  // A step that is sent again is still one step.
  EXPECT_EQ(exchange.Whole({batch}, {2}), "");
}

TEST_P(Lanes, UseThePlanAsItIsWhenTheWaitBegins) {
  const Lane plain = Open(kPatient, OnTimeout::kInvalid);
  Merged merged = MERGED_WITH(Merging(1));
  const Route inputs = Inputs(4);
  const Route placed = std::get<Route>(CopiedTo(device(), inputs));
  ASSERT_OK(plain.Submit(*plan_, placed, stream_.get()));
  merged.Send(0, inputs, {0});
  ASSERT_OK(merged.lane.Expect(plan_, Merged::RowsOf({inputs}), {0}, stream_.get()));
  absl::SleepFor(kShort);  // The server answers.
  prototype_.bias = NormalVector(random_, 256, 1);
  ASSERT_OK(plan_->Update({.bias = prototype_.bias}, stream_.get()));
  for (const Lane& lane : {plain, merged.lane}) {
    EXPECT_EQ(Difference(OrDie(lane.Wait(stream_.get())), prototype_, inputs), "");
    EXPECT_EQ(lane.stats().in_line, 1);
  }
  EXPECT_EQ(Step(plain, inputs), "");
  EXPECT_EQ(plain.stats().served, 1);
}

TEST_P(Lanes, ReplayTheIdsThatTheyAreGiven) {
  for (const Model& model : Models()) {
    SCOPED_TRACE(model.name);
    prototype_ = RouteFor(model, 0, DType::kBfloat16, random_);
    prototype_.block_size = model.has_bias ? 8 : 0;
    plan_ = OrDie(router_.MakePlan(prototype_));
    Route all = prototype_;
    all.logits = NormalMatrix(random_, 9, prototype_.logits.columns(), DType::kBfloat16);
    // Only the first source replays, and the second's rows keep their own choice.
    Values ids = ValuesOf(OrDie(Router::Local().Run(all)).ids);
    const int64_t topk = model.config.topk;
    std::generate_n(ids.begin(), 5 * topk, [&] {
      return static_cast<double>(random_() % (model.config.num_experts + 2)) - 1;
    });
    all.replay_ids = MatrixOf(topk, ids, DType::kInt32);
    const Route expected = {.out = OrDie(Router::Local().Run(all))};

    const Lane plain = Open();
    const Route placed = std::get<Route>(
        CopiedTo(device(), Route{.logits = all.logits, .replay_ids = all.replay_ids}));
    const Route outputs = {.out = OrDie(plain.Run(*plan_, placed, stream_.get()))};
    ASSERT_OK(plain.Check(stream_.get()));
    EXPECT_EQ(FirstDifference(outputs, expected), "");

    Merged merged = MERGED_WITH(Merging(2));
    merged.Send(0, {.logits = RowsAt(all.logits, 0, 5), .replay_ids = RowsAt(all.replay_ids, 0, 5)},
                {0});
    merged.Send(1, {.logits = RowsAt(all.logits, 5, 4)}, {0});
    ASSERT_OK(merged.lane.Expect(plan_, std::array<int64_t, 2>{5, 4}, {0}, stream_.get()));
    const Route joined = {.out = OrDie(merged.lane.Wait(stream_.get()))};
    ASSERT_OK(merged.lane.Check(stream_.get()));
    EXPECT_EQ(FirstDifference(joined, expected), "");
    EXPECT_EQ(plain.stats().served + merged.lane.stats().served, 2);
  }
}

TEST_P(Lanes, IgnoreNoInputOrParameter) {
  Exchange exchange = EXCHANGE(Carrying(1, kPatient));
  const Tensor tokens = exchange.Tokens(2);
  Route batch = Inputs(2);
  batch.input_ids = VectorOf({1, 2}, DType::kInt64);
  EXPECT_THAT(exchange.sources[0].Submit(batch, tokens, {0}),
              IsInvalid("input_ids must not be given"));
  EXPECT_THAT(exchange.sources[0].Submit({.block_size = 8}, tokens, {0}),
              IsInvalid("block_size must be given to the lane's plan and not to a source, got 8"));
  EXPECT_THAT(Open().Submit(*plan_, {.block_size = 4}),
              IsInvalid("block_size must be the plan's (8), got 4"));

  // A step without a plan has no use for logits.
  batch = Inputs(2);
  exchange.Submit(0, batch, {0});
  EXPECT_EQ(exchange.Wait({Dead(batch)}, {0, 0}, /*routed=*/false), "");
  EXPECT_THAT(exchange.lane.stats().missing_sources, ElementsAre(0));
  EXPECT_THAT(exchange.Failure(0), FailsWith(kDeadlineExceeded, "has no reply"));
}

TEST_P(Lanes, OutliveTheirHandlesOnceAGraphHasCapturedThem) {
  if (!device().is_cuda()) GTEST_SKIP() << "needs a lane on a GPU: the host has no graphs";
  if (GetParam().embedded) GTEST_SKIP() << "needs a server whose mappings can be counted";
  const Route batch = Inputs(2);
  const Route placed = std::get<Route>(CopiedTo(kGpu, batch));
  const Tensor step = OrDie(kernels::Clone(VectorOf({0}, DType::kInt64), kGpu, nullptr));
  const Tensor tokens =
      OrDie(kernels::Clone(NormalMatrix(random_, 2, 64, DType::kBfloat16), kGpu, nullptr));
  const Tensor output = OrDie(kernels::Allocate(tokens, kGpu));
  std::optional exchange = EXCHANGE(Carrying(1, kPatient));
  EXPECT_EQ(exchange->Whole({batch}, {-1}), "");
  std::optional local = OrDie(Router::Local().MakePlan(prototype_));
  Route planned = placed;
  planned.out = OrDie(local->Run(placed, {stream_.get()}));
  Route::Outputs outputs;
  const Graph graph(stream_.get(), [&] {
    CHECK_OK(local->Run(planned, {stream_.get()}));
    CHECK_OK(exchange->sources[0].Submit(placed, tokens, {step}, stream_.get()));
    CHECK_OK(exchange->lane.Expect(plan_, Merged::RowsOf({batch}), {step}, stream_.get()));
    outputs = OrDie(exchange->lane.Wait(stream_.get()));
    CHECK_OK(exchange->lane.Reply(outputs.hidden_states, stream_.get()));
    CHECK_OK(exchange->sources[0].Receive(output, stream_.get()));
  });
  const int mapped = server_->MappedMemfds();
  exchange.reset();
  local.reset();
  plan_.reset();
  absl::SleepFor(4 * kShort);
  // The lane is still there. Otherwise a replay would fault.
  ASSERT_GE(server_->MappedMemfds(), mapped);
  graph.Replay();
  EXPECT_EQ(Difference(outputs, prototype_, batch), "");
  EXPECT_EQ(Difference(planned.out, prototype_, batch), "");
  EXPECT_TRUE(BytesOf(output) == BytesOf(tokens));
}

TEST_P(Lanes, RefuseCallsOnceTheyAreClosed) {
  const Merged merged = MERGED_WITH(Merging(1));
  const Lane copy = merged.lane;
  merged.lane.Close();
  merged.sources[0].Close();
  EXPECT_THAT(copy.Ticket(0), FailsWith(kFailedPrecondition, "has been closed"));
  EXPECT_THAT(merged.sources[0].Submit(Inputs(1), {}, {0}),
              FailsWith(kFailedPrecondition, "has been closed"));
}

}  // namespace
}  // namespace moeroute::test
