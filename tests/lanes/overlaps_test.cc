// Lanes beside other threads, streams, captures and updates.
#include <absl/synchronization/notification.h>
#include <absl/time/clock.h>

#include <thread>

#include "tests/lanes/fixture.h"
#include "tests/support/graph.h"

namespace moeroute::test {
namespace {

#define SKIP_ON_THE_HOST() \
  if (!device().is_cuda()) GTEST_SKIP() << "needs a lane on a GPU: the host has no streams"

// Holds a stream up until it is released, or for ten seconds.
class Hold {
 public:
  explicit Hold(Stream stream) : stream_(stream) {
    const auto wait = [](void* released) {
      static_cast<absl::Notification*>(released)->WaitForNotificationWithTimeout(absl::Seconds(10));
    };
    CheckCuda(cudaLaunchHostFunc(stream, wait, &released_));
  }
  ~Hold() {
    released_.Notify();
    CheckCuda(cudaStreamSynchronize(stream_));
  }

  bool holds() const { return cudaStreamQuery(stream_) == cudaErrorNotReady; }

 private:
  Stream stream_;
  absl::Notification released_;
};

TEST_P(Lanes, KeepAnUpdateThatLandsWhileTheyOpen) {
  const absl::Time start = absl::Now();
  Open();
  const absl::Duration opening = absl::Now() - start;
  constexpr int kTries = 12;
  for (int turn = 0; turn < kTries; ++turn) {
    prototype_.bias = NormalVector(random_, 256, 1);
    std::jthread updater([&] {
      absl::SleepFor(opening * turn / kTries);
      CHECK_OK(plan_->Update({.bias = prototype_.bias}));
    });
    const Lane lane = Open();
    updater.join();
    ASSERT_TRUE(Eventually([&] {
      EXPECT_EQ(Step(lane, Inputs(4)), "") << turn;
      return lane.stats().served > 0;
    }));
  }
}

TEST_P(Lanes, GiveThreadsTheirOwnRoutesOrARefusal) {
  const Lane lane = Open();
  const auto refused = FailsWith(absl::StatusCode::kFailedPrecondition, "one step at a time");
  std::atomic<uint64_t> steps = 0;
  std::atomic<uint64_t> refusals = 0;
  const auto work = [&](const Route& inputs, const Route& placed, bool in_two_calls) {
    const auto step = [&]() -> absl::StatusOr<Route::Outputs> {
      if (!in_two_calls) return lane.Run(*plan_, placed, stream_.get());
      RETURN_IF_ERROR(lane.Submit(*plan_, placed, stream_.get()));
      return OrDie(lane.Wait(stream_.get()));
    };
    while ((steps < 1000 || refusals < 1000) && !HasFailure()) {
      const absl::StatusOr<Route::Outputs> outputs = step();
      ++(outputs.ok() ? steps : refusals);
      if (!outputs.ok()) {
        EXPECT_THAT(outputs, refused);
        std::this_thread::yield();
      } else if (!device().is_cuda()) {  // On a GPU the next step reuses them.
        EXPECT_EQ(Difference(*outputs, prototype_, inputs), "");
      }
    }
  };
  const std::vector inputs = {Inputs(4), Inputs(4), Inputs(4), Inputs(4)};
  std::vector<Route> placed;
  placed.reserve(inputs.size());
  for (const Route& one : inputs) placed.push_back(std::get<Route>(CopiedTo(device(), one)));
  std::vector<std::jthread> threads;
  threads.reserve(inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i)
    threads.emplace_back(work, inputs[i], placed[i], i % 2 == 0);
  threads.clear();
  EXPECT_EQ(Step(lane, Inputs(4)), "");
  EXPECT_EQ(lane.stats().served, steps + 1);
}

TEST_P(Lanes, WaitForASubmitOnAnotherStream) {
  SKIP_ON_THE_HOST();
  const Lane lane = Open();
  const auto other = OrDie(kernels::NewStream(kGpu));
  for (int turn = 0; turn < 3; ++turn) {
    const Route inputs = Inputs(4);
    const Route placed = std::get<Route>(CopiedTo(kGpu, inputs));
    std::optional<Hold> hold(other.get());
    ASSERT_OK(lane.Submit(*plan_, placed, other.get()));
    const Route::Outputs outputs = OrDie(lane.Wait(stream_.get()));
    absl::SleepFor(absl::Milliseconds(20));
    hold.reset();
    EXPECT_EQ(Difference(outputs, prototype_, inputs), "");
  }
  EXPECT_EQ(lane.stats().served, 3);
}

TEST_P(Lanes, CloseWithoutWaitingForOtherStreams) {
  SKIP_ON_THE_HOST();
  std::optional lane = Open();
  EXPECT_EQ(Step(*lane, Inputs(4)), "");
  const auto other = OrDie(kernels::NewStream(kGpu));
  const Hold hold(other.get());
  lane.reset();
  EXPECT_TRUE(hold.holds());
}

TEST_P(Lanes, CloseDuringAnothersCapture) {
  SKIP_ON_THE_HOST();
  std::optional closing = Open();
  EXPECT_EQ(Step(*closing, Inputs(4)), "");
  std::optional lane = ForGraphs(Open(absl::Milliseconds(50)));
  const Route inputs = Inputs(4);
  const Route placed = std::get<Route>(CopiedTo(kGpu, inputs));
  Route::Outputs outputs;
  const Graph graph(stream_.get(), [&] {
    CHECK_OK(lane->Submit(*plan_, placed, stream_.get()));
    closing.reset();
    absl::SleepFor(absl::Milliseconds(100));  // Its memory is freed meanwhile.
    outputs = OrDie(lane->Wait(stream_.get()));
  });
  graph.Launch();
  EXPECT_EQ(Difference(outputs, prototype_, inputs), "");
}

}  // namespace
}  // namespace moeroute::test
