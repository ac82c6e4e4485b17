// Lanes with several sources.
#include "tests/lanes/merged.h"
#include "kernels/engine/tensor_memory.h"
#include "tests/lanes/exchange.h"
#include "tests/support/graph.h"

namespace moeroute::test {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

constexpr absl::Duration kTimeout = absl::Milliseconds(50);

LaneOptions Skipping(int64_t sources, absl::Duration timeout) {
  return {.max_tokens = 40,
          .timeout = timeout,
          .sources = sources,
          .source_timeout = timeout,
          .on_missing = OnMissing::kSkip};
}

#define MERGED(sources, timeout) MERGED_WITH(Skipping(sources, timeout))

TEST_P(Lanes, MergeUnequalBatchesInSourceOrder) {
  Merged merged = MERGED(6, kPatient);
  constexpr int kSteps = 120;
  for (int step = 0; step < kSteps; ++step) {
    std::vector<Route> batches;
    for (int source = 0; source < 6; ++source) {
      const int64_t rows = step == 1 ? 0 : std::array{0, 1, 7, 40}[random_() % 4];
      Route& batch = batches.emplace_back(Inputs(rows));
      if (random_() % 4 == 0) batch.live_rows = VectorOf({3}, DType::kInt32);
      Values padding(rows);
      for (double& value : padding) value = static_cast<double>(random_() % 2);
      if (random_() % 4 == 0) batch.is_padding = VectorOf(padding, DType::kUint8);
    }
    ASSERT_EQ(merged.Step(batches), "") << step;
  }
  EXPECT_EQ(merged.lane.stats().served, kSteps);
  EXPECT_THAT(merged.lane.stats().missed_steps, testing::Each(0));
}

TEST_P(Lanes, GiveWhatALocalCallGivesOnTheSameRows) {
  const Route replicated = {
      .config = {2, 1},
      .logits = MatrixOf(2, {}),
      .logical_to_physical_map = MatrixOf(3, {0, 1, 2, 3, 4, -1}, DType::kInt32),
      .logical_replica_count = VectorOf({3, 2}, DType::kInt32),
      .num_physical_experts = 5,
      .block_size = 2};
  const Route balanced = {
      .config = {8, 3}, .logits = MatrixOf(8, {}), .ep_size = 2, .balanced = true, .block_size = 2};
  const Route hashed = {.config = {.num_experts = 6,
                                   .topk = 2,
                                   .scoring_func = ScoringFunc::kSqrtSoftplus,
                                   .hash_routing = true},
                        .logits = MatrixOf(6, {}),
                        .input_ids = VectorOf({}, DType::kInt64),
                        .tid2eid = MatrixOf(2, {0, 5, 3, 1, 2, 4}, DType::kInt32),
                        .block_size = 2};
  for (const Route& prototype : {replicated, balanced, hashed}) {
    prototype_ = prototype;
    plan_ = OrDie(router_.MakePlan(prototype));
    std::vector<Route> batches;
    for (const Values& tokens : {Values{2}, Values{0, 1, 1, 2, 0}, Values{1, 0}}) {
      batches.push_back({.logits = NormalMatrix(random_, std::ssize(tokens),
                                                prototype.logits.columns(), DType::kFloat32)});
      if (prototype.config.hash_routing) batches.back().input_ids = VectorOf(tokens, DType::kInt32);
    }
    EXPECT_EQ(MERGED(3, kPatient).Step(batches), "");
  }
}

TEST_P(Lanes, NameASourceThatIsLateOrMismatchedAndKeepItsRows) {
  Merged merged = MERGED(3, kTimeout);
  const std::vector batches = {Inputs(2), Inputs(3), Inputs(4)};
  merged.Send(0, batches[0]);
  merged.Send(2, batches[2]);
  EXPECT_EQ(merged.Receive({batches[0], Dead(batches[1]), batches[2]}), "");
  EXPECT_THAT(merged.lane.stats().missing_sources, ElementsAre(1));

  merged.Send(1, Inputs(3));  // For the step that has gone.
  merged.Send(0, Inputs(5));
  merged.Send(1, batches[1]);
  merged.Send(2, batches[2]);
  EXPECT_EQ(merged.Receive({Dead(batches[0]), batches[1], batches[2]}), "");
  EXPECT_THAT(merged.lane.stats().missing_sources, ElementsAre(0));

  const uint64_t served = merged.lane.stats().served;
  EXPECT_TRUE(Eventually([&] {
    EXPECT_EQ(merged.Step(batches), "");
    return merged.lane.stats().served > served;
  }));
  EXPECT_THAT(merged.lane.stats().missing_sources, IsEmpty());
  EXPECT_THAT(merged.lane.stats().missed_steps, ElementsAre(1, 1, 0));
}

TEST_P(Lanes, LetASourceRunAheadUntilItsRingIsFull) {
  Merged merged = MERGED(1, kTimeout);
  std::vector<Route> sent;
  for (int step = 0; step < 5; ++step) merged.Send(0, sent.emplace_back(Inputs(2)));
  EXPECT_EQ(merged.sources[0].stats().overflowed, 2);
  for (int step = 0; step < 5; ++step)
    EXPECT_EQ(merged.Receive({step < 3 ? sent[step] : Dead(sent[step])}), "") << step;
  EXPECT_EQ(merged.Step({sent[0]}), "");

  for (int step = 0; step < 2; ++step) EXPECT_EQ(merged.Receive({Dead(sent[0])}), "");
  for (int step = 0; step < 2; ++step) merged.Send(0, sent[0]);
  EXPECT_EQ(merged.sources[0].stats().late, 1);
  EXPECT_EQ(merged.Step({sent[1]}), "");
}

TEST_P(Lanes, TakeANewSourceForADeadOneAndOutliveTheirServer) {
  Merged merged = MERGED(2, kTimeout);
  const std::vector batches = {Inputs(2), Inputs(3)};
  merged.sources.pop_back();
  for (int step = 0; step < 3; ++step) {
    merged.Send(0, batches[0]);
    EXPECT_EQ(merged.Receive({batches[0], Dead(batches[1])}), "");
  }
  merged.sources.push_back(OrDie(LaneSource::Join(router_, OrDie(merged.lane.Ticket(1)))));
  for (int step = 0; step < 3; ++step) merged.Send(1, Inputs(3));  // For those that have gone.
  EXPECT_EQ(merged.Step(batches), "");
  StopServer();
  for (int step = 0; step < 3; ++step) EXPECT_EQ(merged.Step({Inputs(1), Inputs(9)}), "");
  const uint64_t served = merged.lane.stats().served;
  StartServer();
  EXPECT_TRUE(Eventually([&] {
    EXPECT_EQ(merged.Step(batches), "");
    return merged.lane.stats().served > served;
  }));
  EXPECT_OK(LaneSource::Join(router_, OrDie(merged.lane.Ticket(0))));
}

TEST_P(Lanes, MergeInsideGraphs) {
  if (!device().is_cuda()) GTEST_SKIP() << "needs a lane on a GPU: the host has no graphs";
  Merged merged = MERGED(2, kPatient);
  std::vector batches = {Inputs(5), Inputs(40)};
  std::vector<Route> placed;
  placed.reserve(batches.size());
  for (const Route& batch : batches) placed.push_back(std::get<Route>(CopiedTo(kGpu, batch)));
  const Tensor step = OrDie(kernels::Clone(VectorOf({0}, DType::kInt64), kGpu, nullptr));
  Route::Outputs outputs;
  const Graph graph(stream_.get(), [&] {
    CHECK_OK(merged.lane.Expect(plan_, Merged::RowsOf(batches), {step}, stream_.get()));
    for (int i = 0; i < 2; ++i)
      CHECK_OK(merged.sources[i].Submit(placed[i], {}, {step}, stream_.get()));
    outputs = OrDie(merged.lane.Wait(stream_.get()));
  });
  for (int replay = 0; replay < 300; ++replay) {
    batches = {Inputs(5), Inputs(40)};
    for (int i = 0; i < 2; ++i)
      ASSERT_OK(kernels::Copy(batches[i].logits, placed[i].logits, stream_.get()));
    ASSERT_OK(kernels::Copy(VectorOf({1.0 * replay}, DType::kInt64), step, stream_.get()));
    graph.Launch();
    ASSERT_EQ(merged.Difference(outputs, batches), "") << replay;
  }
  EXPECT_EQ(merged.lane.stats().served, 300);
  merged.lane.Close();
}

TEST_P(Lanes, TakeOnlyTheEntryThatIsNamed) {
  Merged merged = MERGED(2, kTimeout);
  const auto send = [&](size_t source, const StepName& name) {
    const Route inputs = Inputs(3);
    merged.Send(source, inputs, name);
    return inputs;
  };
  const Route dead = Dead(Inputs(3));
  // The second joins late, and then sends what has gone by.
  EXPECT_EQ(merged.Receive({send(0, {7, 0}), dead}, {7, 0}), "");
  send(1, {7, 0});
  EXPECT_EQ(merged.Receive({send(0, {7, 1}), send(1, {7, 1})}, {7, 1}), "");
  // The first submits once too often.
  send(0, {8, 0});
  EXPECT_EQ(merged.Receive({send(0, {8, 0}), send(1, {8, 0})}, {8, 0}), "");
  send(0, {8, 0});
  // The second skips a layer, and the first a whole step.
  const Route early = send(1, {9, 0});
  EXPECT_EQ(merged.Receive({send(0, {8, 1}), dead}, {8, 1}), "");
  EXPECT_THAT(merged.lane.stats().missing_sources, ElementsAre(1));
  const Route later = send(0, {10, 0});
  EXPECT_EQ(merged.Receive({dead, early}, {9, 0}), "");
  EXPECT_EQ(merged.Receive({later, send(1, {10, 0})}, {10, 0}), "");

  EXPECT_THAT(merged.lane.stats().missed_steps, ElementsAre(1, 2));
}

TEST_P(Lanes, NameAStepsLayerByItsPlan) {
  Route numbered = prototype_;
  numbered.layer = 5;
  const std::vector plans = {*plan_, OrDie(router_.MakePlan(prototype_)),
                             OrDie(router_.MakePlan(numbered))};
  const Lane lane = Open(plans, {.max_tokens = 4, .timeout = kPatient, .sources = 1});
  const LaneSource source = OrDie(LaneSource::Join(router_, OrDie(lane.Ticket(0))));
  const std::vector inputs = {Inputs(4), Inputs(4), Inputs(4)};
  std::vector<Route> placed;
  for (const int64_t layer : {0, 1, 5}) {
    placed.push_back(std::get<Route>(CopiedTo(device(), inputs[placed.size()])));
    ASSERT_OK(source.Submit(placed.back(), {}, {3, layer}, stream_.get()));
  }
  for (size_t i = 0; i < plans.size(); ++i) {
    ASSERT_OK(lane.Expect(plans[i], std::array{int64_t{4}}, {3}, stream_.get()));
    EXPECT_EQ(Difference(OrDie(lane.Wait(stream_.get())), prototype_, inputs[i]), "");
  }
  EXPECT_THAT(source.Submit(placed[0], {}, {4}), IsInvalid("layer must be given with step"));
  EXPECT_THAT(source.Submit(placed[0], {}, {4, 1024}), IsInvalid("layer must be between 0 and"));
  EXPECT_THAT(source.Submit(placed[0], {}, {VectorOf({4}, DType::kInt32), 0}),
              IsInvalid("step must be an int, or int64 [1] on"));
}

TEST_P(Lanes, RefuseBadMergedCallsAndGoOn) {
  Merged merged = MERGED(2, kPatient);
  const auto expect = [&](const std::vector<int64_t>& rows) {
    return merged.lane.Expect(plan_, rows, {0});
  };
  EXPECT_THAT(expect({1}), IsInvalid("a count for each of the lane's 2 sources, got 1"));
  EXPECT_THAT(expect({1, 41}), IsInvalid("between 0 and max_tokens (40), got 41"));
  EXPECT_THAT(merged.lane.Submit(*plan_, Inputs(1)), IsInvalid("row counts, got logits"));
  EXPECT_THAT(Open().Expect(plan_, {}, {0}), IsInvalid("must be given logits, got row counts"));
  EXPECT_THAT(merged.lane.Ticket(2), IsInvalid("below the lane's sources (2), got 2"));
  EXPECT_THAT(merged.sources[0].Submit(Inputs(41), {}, {0}),
              IsInvalid("max_tokens (40) rows, got 41"));
  EXPECT_THAT(merged.sources[0].Submit({.logits = RowOf({0})}, {}, {0}),
              IsInvalid("must be bfloat16 [1, 256]"));
  std::string ticket = OrDie(merged.lane.Ticket(0));
  ticket[0] = ticket[0] == '0' ? '1' : '0';
  EXPECT_THAT(LaneSource::Join(router_, ticket),
              IsInvalid("ticket must be of a lane that is open"));
  EXPECT_THAT(LaneSource::Join(router_, ""), IsInvalid("ticket must"));
  EXPECT_THAT(Lane::Open(router_, {*plan_}, {.max_tokens = 1, .sources = 33}),
              IsInvalid("sources must be between 0 and the limit (32), got 33"));
  EXPECT_EQ(merged.Step({Inputs(1), Inputs(2)}), "");
}

}  // namespace
}  // namespace moeroute::test
