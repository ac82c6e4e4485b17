// Lanes whose server dies, stalls or restarts.
#include <csignal>

#include "kernels/engine/tensor_memory.h"
#include "tests/lanes/delays.h"
#include "tests/lanes/fixture.h"
#include "tests/service/doomed_client.h"
#include "tests/support/graph.h"

namespace moeroute::test {
namespace {

constexpr absl::Duration kTimeout = absl::Milliseconds(50);

TEST_P(Lanes, LoseNoStepWhileTheServerFreezesDiesAndRestarts) {
  SKIP_UNLESS_PROCESSES_MAY_BE_KILLED();
  // The second is beyond what one launch routes.
  for (const int64_t rows : {4, 600}) {
    const Lane lane = ForGraphs(Open(kTimeout, OnTimeout::kLocal, rows));
    const Route placed = std::get<Route>(CopiedTo(device(), Inputs(rows)));
    Route::Outputs outputs;
    const auto run = [&] { outputs = OrDie(lane.Run(*plan_, placed, stream_.get())); };
    std::optional<Graph> graph;
    if (device().is_cuda()) graph.emplace(stream_.get(), run);
    // Says whether the server served it.
    const auto step = [&] {
      const uint64_t served = lane.stats().served;
      const Route inputs = Inputs(rows);
      CHECK_OK(kernels::Copy(inputs.logits, placed.logits, stream_.get()));
      graph ? graph->Launch() : run();
      EXPECT_EQ(Difference(outputs, prototype_, inputs), "");
      return lane.stats().served > served;
    };
    const auto expect_an_outage = [&](const std::function<void()>& end) {
      for (int i = 0; i < 5; ++i) EXPECT_FALSE(step());
      end();
      EXPECT_TRUE(Eventually(step));
    };
    EXPECT_TRUE(Eventually(step));
    server_->Freeze();
    expect_an_outage([&] { server_->Thaw(); });
    server_->Stop(SIGKILL);
    expect_an_outage([&] { StartServer(); });
    EXPECT_GE(lane.stats().fallbacks, 10);
    EXPECT_EQ(lane.stats().refused, 0);
  }
}

TEST_P(Lanes, StayLocalWhenAServerStopsAndGoOnWithItsSuccessor) {
  const Lane lane = Open(kTimeout);
  const auto served = [&] {
    const uint64_t before = lane.stats().served;
    EXPECT_EQ(Step(lane, Inputs(3)), "");
    return lane.stats().served > before;
  };
  EXPECT_TRUE(Eventually(served));
  StopServer();
  EXPECT_FALSE(served());
  StartServer();
  EXPECT_TRUE(Eventually(served));
}

TEST_P(Lanes, AreServedWhileOtherClientsAreKilledAndTheirMemoryIsFreed) {
  SKIP_UNLESS_PROCESSES_MAY_BE_KILLED();
  const Lane lane = Open();
  const int mapped = server_->MappedMemfds();
  for (int round = 0; round < 10; ++round) {
    Process client({"/proc/self/exe", std::string(kDoomedClientFlag), address_, "lane"});
    client.AwaitLine("ready");
    EXPECT_EQ(Step(lane, Inputs(3)), "");
    client.Stop(SIGKILL);
    EXPECT_EQ(Step(lane, Inputs(3)), "");
  }
  EXPECT_EQ(lane.stats().served, 20);
  EXPECT_TRUE(Eventually([&] { return server_->MappedMemfds() == mapped; }));
}

TEST_P(Lanes, DiscardAnswersThatComeLate) {
  if (!Serving().is_cuda()) GTEST_SKIP() << "needs a lane that a GPU serves, to delay its stream";
  StopServer();
  std::optional<DelayedServer> embedded;
  std::optional<Process> child;
  if (GetParam().embedded) {
    embedded.emplace(OptionsFor(address_));
  } else {
    child.emplace(std::vector<std::string>{"/proc/self/exe", std::string(kDelayedServerFlag),
                                           address_, Serving().ToString(),
                                           GetParam().resident ? "1" : "0"});
    child->AwaitLine("ready");
  }
  const Lane lane = Open(absl::Milliseconds(1));
  // Freeing GPU memory would wait for the delay to end.
  const Route placed = std::get<Route>(CopiedTo(device(), Inputs(5)));
  EXPECT_TRUE(Eventually([&] {
    for (int step = 0; step < 100; ++step) {
      const Route inputs = Inputs(5);
      CHECK_OK(kernels::Copy(inputs.logits, placed.logits, stream_.get()));
      EXPECT_EQ(Difference(OrDie(lane.Run(*plan_, placed, stream_.get())), prototype_, inputs), "");
    }
    return HasFailure() || std::min(lane.stats().served, lane.stats().fallbacks) > 100;
  })) << lane.stats().served
      << " served, " << lane.stats().fallbacks << " not";
  EXPECT_EQ(lane.stats().refused, 0);
}

TEST_P(Lanes, CanMarkALateStepInvalid) {
  const Lane lane = Open(kTimeout, OnTimeout::kInvalid);
  StopServer();
  const Route placed = std::get<Route>(CopiedTo(device(), Inputs(3)));
  Route no_rows = Inputs(3);
  no_rows.live_rows = VectorOf({0}, DType::kInt32);
  EXPECT_EQ(Difference(OrDie(lane.Run(*plan_, placed, stream_.get())), prototype_, no_rows), "");
  EXPECT_EQ(lane.stats().fallbacks, 1);
}

TEST_P(Lanes, NeverUseConstantsWhoseUpdateTheServerMissed) {
  SKIP_UNLESS_PROCESSES_MAY_BE_KILLED();
  const Lane lane = Open();
  server_->Freeze();
  prototype_.bias = NormalVector(random_, 256, 1);
  ASSERT_THAT(plan_->Update({.bias = prototype_.bias}, stream_.get()),
              FailsWith(absl::StatusCode::kDeadlineExceeded, "the plan is updated"));
  server_->Stop(SIGKILL);
  StartServer();
  EXPECT_TRUE(Eventually([&] {
    EXPECT_EQ(Step(lane, Inputs(3)), "");
    return lane.stats().served > 0;
  }));
}

}  // namespace
}  // namespace moeroute::test
