// Merged lanes that carry hidden states to their owner, and its output back.
#include <absl/time/clock.h>

#include <numeric>
#include <thread>

#include <absl/cleanup/cleanup.h>

#include "kernels/engine/tensor_memory.h"
#include "kernels/select/tuning.h"
#include "tests/lanes/exchange.h"
#include "tests/lanes/fixture.h"
#include "tests/lanes/merged.h"
#include "tests/support/graph.h"

namespace moeroute::test {
namespace {

using enum absl::StatusCode;
using testing::ElementsAre;
using testing::HasSubstr;

constexpr absl::Duration kTimeout = absl::Milliseconds(50);

TEST_P(Lanes, CarryHiddenStatesOutAndTheReplyBack) {
  for (const auto& [hidden_size, dtype] :
       {std::pair(7168, DType::kBfloat16), {5, DType::kFloat32}, {1, DType::kFloat16}}) {
    Exchange exchange = EXCHANGE(Carrying(3, kPatient, hidden_size, dtype));
    constexpr int kSteps = 16;
    for (int step = 0; step < kSteps; ++step) {
      std::vector<Route> batches;
      for (int source = 0; source < 3; ++source) {
        batches.push_back(Inputs(step == 1 ? 0 : std::array{0, 1, 7, 40}[random_() % 4]));
        if (random_() % 4 == 0) batches.back().live_rows = VectorOf({3}, DType::kInt32);
      }
      const StepName name = step < kSteps / 2 ? StepName() : StepName{step, 0};
      ASSERT_EQ(exchange.Whole(batches, name, /*routed=*/step % 4 != 3), "")
          << hidden_size << ", step " << step;
    }
    const LaneStats stats = exchange.lane.stats();
    EXPECT_EQ(stats.served + stats.in_line, kSteps * 3 / 4);
    EXPECT_EQ(stats.why_slow, "");
    for (const LaneSource& source : exchange.sources) EXPECT_EQ(source.stats().unanswered, 0);
  }
}

TEST_P(Lanes, CarryAPrefill) {
  Exchange exchange = EXCHANGE(Carrying(2, kPatient, 1024, DType::kBfloat16, 2048));
  EXPECT_EQ(exchange.Whole({Inputs(2048), Inputs(1501)}, {0}), "");
  EXPECT_EQ(exchange.Whole({Inputs(1), Inputs(1)}, {1}), "");
}

TEST_P(Lanes, CarryTwoMicroBatchesWhoseRoutesTheServerPrepares) {
  std::array exchanges = {EXCHANGE(Carrying(2, kPatient)), EXCHANGE(Carrying(2, kPatient))};
  for (int step = 0; step < 10; ++step) {
    const std::array batches = {std::vector{Inputs(3), Inputs(9)},
                                std::vector{Inputs(4), Inputs(1)}};
    for (const int half : {0, 1}) {
      for (const int source : {0, 1}) exchanges[half].Submit(source, batches[half][source], {step});
    }
    for (const int half : {0, 1}) EXPECT_EQ(exchanges[half].Wait(batches[half], {step}), "");
    for (const int half : {1, 0}) EXPECT_EQ(exchanges[half].Finish(), "");
  }
  // A step that is expected early finds its routes ready.
  Exchange& exchange = exchanges[0];
  const uint64_t served = exchange.lane.stats().served;
  EXPECT_TRUE(Eventually([&] {
    EXPECT_EQ(exchange.WaitLate({Inputs(3), Inputs(9)}), "");
    return exchange.lane.stats().served >= served + 5;
  }));
}

TEST_P(Lanes, GoOnWithoutAMissingSourceWhoseOwnStepFails) {
  Exchange exchange = EXCHANGE(Carrying(2, kTimeout));
  const std::vector batches = {Inputs(2), Inputs(3)};
  EXPECT_EQ(exchange.Whole(batches, {0}), "");
  exchange.Submit(0, batches[0], {1});
  EXPECT_EQ(exchange.Wait({batches[0], Dead(batches[1])}, {1}), "");
  EXPECT_THAT(exchange.lane.stats().missing_sources, ElementsAre(1));
  exchange.Submit(1, batches[1], {1});
  exchange.Reply();
  EXPECT_TRUE(exchange.ReceivesItsRows(0));
  EXPECT_THAT(exchange.Failure(1), FailsWith(kDeadlineExceeded, "step 1, layer 0 has no reply"));
  EXPECT_EQ(exchange.Whole(batches, {2}), "");
  EXPECT_EQ(exchange.sources[0].stats().unanswered, 0);
  EXPECT_EQ(exchange.sources[1].stats().unanswered, 1);
}

TEST_P(Lanes, AlignAStepToItsOwnBlockSize) {
  Exchange exchange = EXCHANGE(Carrying(2, kPatient));
  int64_t step = 0;
  for (const int64_t block_size : {8, 1, 0, 3, 8}) {
    Route prototype = prototype_;
    prototype.block_size = block_size;
    // Until the server has routed one too.
    const uint64_t served = exchange.lane.stats().served;
    EXPECT_TRUE(Eventually([&] {
      const std::vector batches = {Inputs(40), Inputs(40)};
      for (const int source : {0, 1}) exchange.Submit(source, batches[source], {step});
      CHECK_OK(exchange.lane.Expect(plan_, Merged::RowsOf(batches), {step++}, stream_.get(),
                                    block_size));
      absl::SleepFor(absl::Milliseconds(5));
      const Route::Outputs outputs = OrDie(exchange.lane.Wait(stream_.get()));
      CHECK_OK(kernels::Synchronize(device(), stream_.get()));
      EXPECT_EQ(MergedDifference(outputs, prototype, batches), "") << block_size;
      EXPECT_EQ(outputs.experts_ids.given(), block_size != 0);
      CHECK_OK(exchange.lane.Reply(outputs.hidden_states, stream_.get()));
      for (const int source : {0, 1}) CHECK_OK(exchange.Receive(source).first);
      return exchange.lane.stats().served > served;
    }));
  }
  const std::array<int64_t, 2> rows = {1, 1};
  for (const int64_t size : {int64_t{-1}, int64_t{9}, int64_t{1} << 32}) {
    EXPECT_THAT(
        exchange.lane.Expect(plan_, rows, {step}, stream_.get(), size),
        IsInvalid(absl::StrCat("block_size must be between 0 and the plan's (8), got ", size)));
  }
  EXPECT_THAT(exchange.lane.Expect(std::nullopt, rows, {step, 0}, stream_.get(), 8),
              IsInvalid("block_size must not be given without a plan, got 8"));
  EXPECT_EQ(exchange.Whole({Inputs(40), Inputs(40)}, {step}), "");
}

// A replica shows its row, and a served step that the kernel behind it has done nothing.
TEST_P(Lanes, RouteWithoutAlignmentInEachSpecialisedKernel) {
  for (const kernels::SelectTuning& tuning : kernels::kSelectTunings) {
    if (!tuning.specialised()) continue;
    SCOPED_TRACE(absl::StrCat("tuning ", &tuning - kernels::kSelectTunings.data()));
    const int64_t experts = int64_t{32} * tuning.per_lane;
    const int64_t groups = tuning.ranking == kernels::SelectTuning::kGrouped ? 8 : 1;
    const bool on_logits = tuning.ranking == kernels::SelectTuning::kOnLogits;
    Model model = {"", {experts, 8, groups, (groups + 1) / 2, tuning.scoring}, !on_logits};
    model.config.select_on_logits = on_logits;
    prototype_ = RouteFor(model, 0, DType::kBfloat16, random_);
    Values slots(2 * experts);
    std::iota(slots.begin(), slots.end(), 0);
    prototype_.logical_to_physical_map = MatrixOf(2, slots, DType::kInt32);
    prototype_.logical_replica_count = VectorOf(Values(experts, 2), DType::kInt32);
    prototype_.num_physical_experts = 2 * experts;
    plan_ = OrDie(router_.MakePlan(prototype_));
    Exchange exchange = EXCHANGE(Carrying(2, kPatient));
    const auto fresh_batches = [&] {
      return std::vector<Route>{{.logits = NormalMatrix(random_, 3, experts, DType::kBfloat16),
                                 .live_rows = VectorOf({2}, DType::kInt32)},
                                {.logits = NormalMatrix(random_, 6, experts, DType::kBfloat16)}};
    };
    EXPECT_EQ(exchange.Whole(fresh_batches(), {}), "");
    const uint64_t served = exchange.lane.stats().served;
    EXPECT_TRUE(Eventually([&] {
      EXPECT_EQ(exchange.WaitLate(fresh_batches()), "");
      return exchange.lane.stats().served > served;
    }));
  }
}

TEST_P(Lanes, WaitForASourcePastTheServersTimeOutUntilTheyGiveUp) {
  LaneOptions options = Carrying(1, absl::Milliseconds(1));
  options.source_timeout = absl::Minutes(1);
  Exchange exchange = EXCHANGE(options);
  const auto wait_beside = [&](int64_t step, const auto& late) {
    const std::jthread other([&] {
      absl::SleepFor(2 * kTimeout);
      late();
    });
    CHECK_OK(exchange.lane.Expect(std::nullopt, std::array{int64_t{2}}, {step, 0}, stream_.get()));
    CHECK_OK(exchange.lane.Wait(stream_.get()).status());
    CHECK_OK(kernels::Synchronize(device(), stream_.get()));
    return exchange.lane.stats().missing_sources;
  };
  // A source on the host needs nothing of a GPU that is waiting for it.
  const Tensor tokens = exchange.Tokens(2);
  EXPECT_THAT(wait_beside(0, [&] { CHECK_OK(exchange.sources[0].Submit({}, tokens, {0, 0})); }),
              testing::IsEmpty());
  EXPECT_THAT(wait_beside(1, [&] { CHECK_OK(exchange.lane.GiveUp()); }), ElementsAre(0));
  // These would otherwise take ten minutes.
  for (int64_t step = 2; step < 12; ++step) EXPECT_THAT(wait_beside(step, [] {}), ElementsAre(0));

  options.source_timeout = absl::Minutes(11);
  EXPECT_THAT(Lane::Open(router_, {*plan_}, options),
              IsInvalid("source_timeout must be between 1ms and 10m, got 11m"));
}

// Each would otherwise take the ten minutes.
TEST_P(Lanes, EndAReceiveWhenTheOwnerMovesOnOrCloses) {
  LaneOptions options = Carrying(1, kTimeout);
  options.reply_timeout = absl::Minutes(10);
  Exchange exchange = EXCHANGE(options);
  const Route batch = Inputs(2);
  exchange.Submit(0, batch, {0});
  EXPECT_EQ(exchange.Wait({batch}, {0}), "");
  EXPECT_EQ(exchange.Wait({Dead(batch)}, {1}), "");
  EXPECT_THAT(exchange.Failure(0), FailsWith(kDeadlineExceeded, "has no reply"));
  EXPECT_FALSE(exchange.sources[0].stats().owner_gone);

  exchange.Submit(0, batch, {2});
  StopServer();
  StartServer();
  exchange.lane = Open({*plan_}, options);
  EXPECT_THAT(exchange.Failure(0), FailsWith(kUnavailable, "owner has closed it, or died"));
  EXPECT_TRUE(exchange.sources[0].stats().owner_gone);
  EXPECT_EQ(exchange.sources[0].stats().unanswered, 2);

  ASSERT_OK(exchange.sources[0].Rejoin(router_, OrDie(exchange.lane.Ticket(0)), stream_.get()));
  EXPECT_FALSE(exchange.sources[0].stats().owner_gone);
  EXPECT_EQ(exchange.Whole({batch}, {0}), "");
}

TEST_P(Lanes, NeverGiveAReplyThatCameLateToTheNextStep) {
  LaneOptions options = Carrying(1, kPatient);
  options.reply_timeout = kTimeout;
  Exchange exchange = EXCHANGE(options);
  const Route batch = Inputs(2);
  exchange.Submit(0, batch, {0});
  EXPECT_EQ(exchange.Wait({batch}, {0}), "");
  EXPECT_THAT(exchange.Failure(0), FailsWith(kDeadlineExceeded, "has no reply"));
  exchange.Submit(0, batch, {1});
  exchange.Reply();
  EXPECT_THAT(exchange.Failure(0), FailsWith(kDeadlineExceeded, "has no reply"));
  EXPECT_EQ(exchange.Whole({batch}, {2}), "");
}

TEST_P(Lanes, HandATicketToTheLastSourceThatSubmits) {
  Exchange exchange = EXCHANGE(Carrying(1, kPatient));
  EXPECT_EQ(exchange.Whole({Inputs(2)}, {0}), "");
  const LaneSource old = std::exchange(
      exchange.sources[0], OrDie(LaneSource::Join(router_, OrDie(exchange.lane.Ticket(0)))));
  EXPECT_EQ(exchange.Whole({Inputs(3)}, {1}), "");
  const Tensor tokens = OrDie(kernels::Clone(exchange.Tokens(1), device(), nullptr));
  EXPECT_THAT(old.Submit({}, tokens, {2}),
              FailsWith(kFailedPrecondition, "taken this one's ticket"));
  EXPECT_EQ(exchange.Whole({Inputs(1)}, {2}), "");
}

TEST_P(Lanes, ExchangeWithoutTheirServer) {
  Exchange exchange = EXCHANGE(Carrying(2, kTimeout));
  StopServer();
  for (int step = 0; step < 5; ++step)
    EXPECT_EQ(exchange.Whole({Inputs(2), Inputs(7)}, {step}), "");
  EXPECT_EQ(exchange.lane.stats().served, 0);
}

class ExchangeAcross : public Lanes {
 protected:
  // Between the lane's device and a source's. Returns why that is slow.
  std::string RoundTrips(Device other) {
    const Lane lane = Open({*plan_}, Carrying(1, kPatient, 4096));
    const LaneSource source = OrDie(LaneSource::Join(router_, OrDie(lane.Ticket(0))));
    const auto theirs = OrDie(kernels::NewStream(other));
    int64_t step = 0;
    for (const int64_t rows : {1, 40, 7, 1, 40}) {
      const Route inputs = Inputs(rows);
      const Route placed = std::get<Route>(CopiedTo(other, inputs));
      // The rows have gaps, as in a slice of a wider buffer.
      const Tensor wide = NormalMatrix(random_, rows, 4104, DType::kBfloat16);
      const auto slice = [](Tensor tensor) {
        tensor.row_stride = std::exchange(tensor.shape[1], 4096);
        return tensor;
      };
      const Tensor tokens = slice(OrDie(kernels::Clone(wide, other, nullptr)));
      const Tensor output = OrDie(kernels::Allocate(tokens, other));
      CHECK_OK(source.Submit(placed, tokens, {++step}, theirs.get()));
      CHECK_OK(lane.Expect(plan_, {&rows, 1}, {step}, stream_.get()));
      const Route::Outputs outputs = OrDie(lane.Wait(stream_.get()));
      CHECK_OK(lane.Reply(outputs.hidden_states, stream_.get()));
      CHECK_OK(source.Receive(output, theirs.get()));
      CHECK_OK(kernels::Synchronize(other, theirs.get()));
      EXPECT_EQ(Difference(outputs, prototype_, inputs), "");
      EXPECT_TRUE(BytesOf(output) == BytesOf(slice(wide))) << rows;
    }
    return lane.stats().why_slow;
  }
};

TEST_P(ExchangeAcross, TheHostAndAGpu) {
  SKIP_WITHOUT_GPUS(1);
  const bool has_gpu_rings = device().is_cuda() && !GetParam().pinned;
  EXPECT_THAT(
      RoundTrips(device().is_cuda() ? Device::Cpu() : kGpu),
      HasSubstr(has_gpu_rings ? "source 0 cannot reach the memory of the owner's GPU" : ""));
}

TEST_P(ExchangeAcross, TwoGpus) {
  SKIP_WITHOUT_GPUS(2);
  EXPECT_THAT(RoundTrips(Device::Cuda(1)), testing::Not(HasSubstr("takes turns")));
}

INSTANTIATE_TEST_SUITE_P(, ExchangeAcross,
                         testing::Values(LaneSetup{"HostOwner"}, LaneSetup{"GpuOwner", kGpu, kGpu},
                                         LaneSetup{.name = "GpuOwnerPinned",
                                                   .device = kGpu,
                                                   .server = kGpu,
                                                   .embedded = true,
                                                   .pinned = true}),
                         [](const auto& info) { return info.param.name; });

TEST_P(Lanes, KeepASourcesGraphWhenItsOwnerRestarts) {
  if (!device().is_cuda()) GTEST_SKIP() << "needs a lane on a GPU: the host has no graphs";
  if (GetParam().embedded) GTEST_SKIP() << "needs a server that frees memory in another process";
  Exchange exchange = EXCHANGE(Carrying(1, kPatient));
  const LaneSource& source = exchange.sources[0];
  const auto theirs = OrDie(kernels::NewStream(kGpu));
  const auto placed = [](const Tensor& tensor) {
    return OrDie(kernels::Clone(tensor, kGpu, nullptr));
  };
  const Tensor tokens = placed(exchange.Tokens(9));
  const Tensor output = placed(tokens);
  const Tensor step = placed(VectorOf({0}, DType::kInt64));
  const Graph graph(theirs.get(), [&] {
    CHECK_OK(source.Submit({}, tokens, {step, 0}, theirs.get()));
    CHECK_OK(source.Receive(output, theirs.get()));
  });
  const absl::Cleanup close = [&] { source.Close(); };
  for (const int64_t number : {5, 6, 0, 1, 0, 1, 0, 1, 0, 1}) {
    if (number == 0) {
      exchange.lane = Open({*plan_}, Carrying(1, kPatient));
      ASSERT_OK(source.Rejoin(router_, OrDie(exchange.lane.Ticket(0)), theirs.get()));
    }
    const Tensor sent = exchange.Tokens(9);
    ASSERT_OK(kernels::Copy(sent, tokens, theirs.get()));
    ASSERT_OK(
        kernels::Copy(VectorOf({static_cast<double>(number)}, DType::kInt64), step, theirs.get()));
    graph.Launch();
    ASSERT_OK(
        exchange.lane.Expect(std::nullopt, std::array{int64_t{9}}, {number, 0}, stream_.get()));
    ASSERT_OK(
        exchange.lane.Reply(OrDie(exchange.lane.Wait(stream_.get())).hidden_states, stream_.get()));
    ASSERT_OK(kernels::Synchronize(kGpu, theirs.get()));
    EXPECT_TRUE(BytesOf(output) == BytesOf(sent)) << number;
  }
}

TEST_P(Lanes, RefuseBadExchangeCallsAndGoOn) {
  const auto open = [&](const LaneOptions& options) {
    return Lane::Open(router_, {*plan_}, options);
  };
  EXPECT_THAT(open(Carrying(0, kPatient)),
              IsInvalid("sources must be at least 1 with hidden_size, got 0"));
  EXPECT_THAT(open(Carrying(1, kPatient, 32769)),
              IsInvalid("hidden_size must be between 1 and the limit (32768), got 32769"));
  EXPECT_THAT(open(Carrying(1, kPatient, 8, DType::kInt32)), IsInvalid("hidden_dtype must be"));
  EXPECT_THAT(open(Carrying(1, kPatient, 32768, DType::kFloat32, 65536)),
              IsInvalid("the bytes of a step's hidden states must be"));
  EXPECT_THAT(open({.max_tokens = 1, .reply_timeout = absl::Minutes(11)}),
              IsInvalid("reply_timeout must be between 1ms and 10m, got 11m"));

  Exchange exchange = EXCHANGE(Carrying(1, kPatient));
  const LaneSource& source = exchange.sources[0];
  const auto tokens = [&](int64_t rows) {
    return OrDie(kernels::Clone(exchange.Tokens(rows), device(), nullptr));
  };
  const Route inputs = std::get<Route>(CopiedTo(device(), Inputs(2)));
  EXPECT_THAT(source.Submit(inputs, {}, {0}), IsInvalid("hidden_states must be bfloat16"));
  EXPECT_THAT(source.Submit(inputs, tokens(41), {}),
              IsInvalid("hidden_states must have at most max_tokens (40) rows, got 41"));
  EXPECT_THAT(source.Submit(inputs, tokens(3), {}), IsInvalid("logits must be bfloat16 [3, 256]"));
  EXPECT_THAT(source.Receive(tokens(2)), FailsWith(kFailedPrecondition, "no step to receive"));
  EXPECT_THAT(exchange.lane.Reply(tokens(2)),
              FailsWith(kFailedPrecondition, "no step to reply to"));
  const Lane wider = Open({*plan_}, Carrying(1, kPatient, 128));
  EXPECT_THAT(source.Rejoin(router_, OrDie(wider.Ticket(0))),
              IsInvalid("ticket must be of a lane like the last"));

  const Route batch = Inputs(2);
  exchange.Submit(0, batch, {});
  EXPECT_EQ(exchange.Wait({batch}, {}), "");
  EXPECT_THAT(exchange.lane.Reply(tokens(3)), IsInvalid("output must be bfloat16 [2, 64]"));
  EXPECT_THAT(source.Receive(tokens(3)), IsInvalid("output must be bfloat16 [2, 64]"));
  EXPECT_EQ(exchange.Finish(), "");

  const Lane plain = Open({*plan_}, {.max_tokens = 2, .sources = 1});
  EXPECT_THAT(plain.Reply(tokens(2)), IsInvalid("must have a hidden_size to reply"));
  EXPECT_THAT(plain.Expect(std::nullopt, std::array{int64_t{2}}, {}),
              IsInvalid("plan must be given"));
  EXPECT_THAT(
      OrDie(LaneSource::Join(router_, OrDie(plain.Ticket(0)))).Submit(inputs, tokens(2), {}),
      IsInvalid("hidden_states must not be given to a lane without hidden_size"));
}

}  // namespace
}  // namespace moeroute::test
