// Lanes whose plans start from hidden states.
#include "kernels/engine/tensor_memory.h"
#include "lane/protocol/owner_calls.h"
#include "tests/lanes/fixture.h"
#include "tests/lanes/merged.h"
#include "tests/reference/values.h"
#include "tests/support/graph.h"

namespace moeroute::test {
namespace {

using testing::ElementsAre;

constexpr int64_t kHidden = 200;

// A plan with a gate before another's stages.
class Gated {
 public:
  Gated(const Router& router, Route prototype, Device device) : device_(device) {
    prototype.logits = {};
    prototype.hidden_states = States(0);
    prototype.gate_weight = weight_ = States(prototype.config.num_experts);
    plan = OrDie(router.MakePlan(prototype));
  }

  Tensor States(int64_t rows) {
    return OrDie(
        kernels::Clone(NormalMatrix(random_, rows, kHidden, DType::kBfloat16), device_, nullptr));
  }
  // The inputs that give the same routes without a gate, on the host.
  Route AsLogits(const Tensor& states) const {
    const Tensor logits =
        OrDie(Router::Local().Run(Gate{states, weight_}, {.device = device_})).logits;
    return {.logits = OrDie(kernels::Clone(logits, Device::Cpu(), nullptr))};
  }
  void Reload() { CHECK_OK(plan->Update({.gate_weight = weight_ = States(weight_.rows())})); }

  std::optional<Plan<Route>> plan;

 private:
  Device device_;
  Random random_{3};
  Tensor weight_;
};

TEST_P(Lanes, RouteFromHiddenStatesWithOrWithoutTheServer) {
  Gated gated(router_, prototype_, device());
  const Lane lane = Open({*plan_, *gated.plan}, {300, {}, absl::Seconds(1)});
  const auto step = [&](int64_t rows) {
    const Tensor states = gated.States(rows);
    const auto outputs = OrDie(lane.Run(*gated.plan, {.hidden_states = states}, stream_.get()));
    CHECK_OK(kernels::Synchronize(device(), stream_.get()));
    return Difference(outputs, prototype_, gated.AsLogits(states));
  };
  for (const int64_t rows : {1, 0, 16, 300}) {
    EXPECT_EQ(step(rows), "") << rows;
    EXPECT_EQ(Step(lane, Inputs(rows)), "") << rows;
    gated.Reload();
  }
  const bool on_the_cpu = !device().is_cuda() || !Serving().is_cuda();
  EXPECT_EQ(lane.stats().server_device == "cpu", on_the_cpu);
  EXPECT_EQ(lane.stats().in_line, device().is_cuda() && on_the_cpu ? 4 : 0);
  EXPECT_EQ(lane.stats().served + lane.stats().in_line, 8);
  StopServer();
  EXPECT_EQ(step(5), "");
}

TEST_P(Lanes, ReplayAGate) {
  if (!device().is_cuda()) GTEST_SKIP() << "needs a lane on a GPU";
  Gated gated(router_, prototype_, device());
  const Lane lane = Open({*gated.plan}, {16, {}, kPatient});
  const Tensor states = gated.States(16);
  Route::Outputs outputs;
  const Graph graph(stream_.get(), [&] {
    outputs = OrDie(lane.Run(*gated.plan, {.hidden_states = states}, stream_.get()));
  });
  for (int replay = 0; replay < 4; ++replay) {
    const Tensor fresh = gated.States(16);
    ASSERT_OK(kernels::Copy(fresh, states, stream_.get()));
    graph.Replay();
    EXPECT_EQ(Difference(outputs, prototype_, gated.AsLogits(states)), "");
    gated.Reload();
  }
  EXPECT_EQ(lane.stats().fallbacks, 0);
  lane.Close();
}

TEST_P(Lanes, MergeSourcesThatSendOnlyHiddenStates) {
  for (const int64_t hidden_size : {int64_t{0}, kHidden}) {
    SCOPED_TRACE(hidden_size);
    Gated gated(router_, prototype_, device());
    const LaneOptions options = {.max_tokens = 9,
                                 .timeout = absl::Seconds(1),
                                 .sources = 2,
                                 .hidden_size = hidden_size,
                                 .source_timeout = absl::Seconds(1),
                                 .on_missing = OnMissing::kSkip};
    Merged merged(Open({*gated.plan}, options), router_, *gated.plan, prototype_, device(),
                  stream_.get());
    // More steps than a ring has slots. In the last one the first source is silent.
    constexpr int64_t kSteps = 7;
    for (int64_t step = 1; step <= kSteps; ++step) {
      const std::array states = {gated.States(step), gated.States(step % 3)};
      std::vector batches = {gated.AsLogits(states[0]), gated.AsLogits(states[1])};
      if (step < kSteps) merged.Send(0, {}, {step}, states[0]);
      if (step == kSteps) batches[0] = Dead(batches[0]);
      merged.Send(1, {.hidden_states = states[1]}, {step});
      ASSERT_OK(merged.lane.Expect(gated.plan, Merged::RowsOf(batches), {step}, stream_.get()));
      const Route::Outputs outputs = OrDie(merged.lane.Wait(stream_.get()));
      EXPECT_EQ(merged.Difference(outputs, batches), "") << step;
      ASSERT_EQ(outputs.hidden_states.given(), hidden_size != 0);
      if (hidden_size == 0) continue;
      ASSERT_OK(merged.lane.Reply(outputs.hidden_states, stream_.get()));
      const Tensor echo = OrDie(kernels::Allocate(states[1], device()));
      ASSERT_OK(merged.sources[1].Receive(echo, stream_.get()));
      ASSERT_OK(kernels::Synchronize(device(), stream_.get()));
      EXPECT_EQ(FirstDifference(Gate{.out = {echo}}, Gate{.out = {states[1]}}), "") << step;
    }
    const LaneStats stats = merged.lane.stats();
    EXPECT_EQ(stats.served + stats.in_line, kSteps - 1);
    EXPECT_TRUE(device().is_cuda() || stats.in_line == 0);
    EXPECT_THAT(stats.missed_steps, ElementsAre(1, 0));
  }
}

TEST_P(Lanes, RefuseWhatDoesNotFitAGate) {
  Gated gated(router_, prototype_, device());
  const auto open = [&](LaneOptions options) {
    options.device = device();
    return Lane::Open(router_, {*gated.plan}, options);
  };
  EXPECT_THAT(open({.max_tokens = 4, .sources = 1, .hidden_size = 64}),
              IsInvalid("hidden_size and hidden_dtype must be those of the plans' gates (200, "
                        "bfloat16), got 64 and bfloat16"));
  const Lane lane = OrDie(open({4}));
  EXPECT_THAT(lane.Logits(*gated.plan, 1), IsInvalid("plan must take logits, got one with a gate"));
  EXPECT_THAT(lane.Run(*gated.plan, std::get<Route>(CopiedTo(device(), Inputs(1)))),
              IsInvalid("logits must not be given to a lane with this plan"));
  EXPECT_THAT(lane.Run(*gated.plan, {}), IsInvalid("hidden_states must be bfloat16 [0, 200]"));
  EXPECT_THAT(
      Open().Run(*plan_, {.logits = OrDie(kernels::Clone(Inputs(1).logits, device(), nullptr)),
                          .hidden_states = gated.States(1)}),
      IsInvalid("hidden_states must not be given to a lane with this plan"));
}

// What a GPU does with a gate whose server is of another kind.
TEST(LaneChannel, AWithheldStepIsNotPostedAndCountsAsInLine) {
  lane::OwnerState state;
  lane::Mailbox mailbox;
  lane::DataHeader header;
  const lane::Channel channel = {.state = &state,
                                 .mailbox = &mailbox,
                                 .header = &header,
                                 .timeout_ns = 1'000'000,
                                 .falls_back_to_no_rows = true,
                                 .withholds = true};
  lane::HostTeam team;
  Perform(lane::SubmitCall{channel, {.rows = 3}}, team);
  Perform(lane::WaitCall{channel}, team);
  EXPECT_EQ(uint64_t{mailbox.request.Load().sequence}, 0);
  EXPECT_EQ(mailbox.abandoned.Load(), 0);
  EXPECT_THAT((std::array{state.runs_here, state.live}), ElementsAre(1, 3));
  EXPECT_EQ(state.counts.in_line.Load(), 1);
  EXPECT_EQ(state.counts.fallbacks.Load(), 0);
}

}  // namespace
}  // namespace moeroute::test
