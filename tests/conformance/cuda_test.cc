// What only a GPU has: streams, graphs, and tables that the host cannot see.
#include <thread>

#include "kernels/engine/tensor_memory.h"
#include "server/server.h"
#include "tests/conformance/ways.h"
#include "tests/support/graph.h"
#include "tests/support/process.h"

namespace moeroute::test {
namespace {

using enum DType;

class Cuda : public testing::Test {
 protected:
  void SetUp() override {
    SKIP_WITHOUT_GPUS(1);
    stream_ = OrDie(kernels::NewStream(kGpu));
    options_.stream = stream_.get();
  }

  static Tensor OnGpu(const Tensor& tensor) { return OrDie(kernels::Clone(tensor, kGpu, nullptr)); }
  Values Read(const Tensor& tensor) const {
    return ValuesOf(OrDie(kernels::Clone(tensor, Device::Cpu(), options_.stream)));
  }
  Route Aligned(int64_t rows) {
    Route op = RouteFor(Models()[0], rows, kBfloat16, random_);
    op.block_size = 64;
    op.out = OrDie(router_.Run(op));
    return op;
  }

  const Router router_ = Router::Local();
  std::shared_ptr<CUstream_st> stream_;
  CallOptions options_;
  Random random_{7};
};

TEST_F(Cuda, AReplayReadsTheLiveCountAfresh) {
  Route op = {.config = {4, 2},
              .logits = OnGpu(MatrixOf(4, Values(16, 0))),
              .live_rows = OnGpu(VectorOf({4}, kInt32)),
              .block_size = 1};
  const Graph graph(options_.stream, [&] { op.out = OrDie(router_.Run(op, options_)); });
  for (const auto& [live, routes] : {std::pair(3.0, 6.0), {1, 2}}) {
    ASSERT_OK(kernels::Copy(VectorOf({live}, kInt32), op.live_rows, options_.stream));
    graph.Replay();
    EXPECT_THAT(Read(op.out.num_tokens_post_pad), Are({routes}));
    EXPECT_EQ(std::ranges::count(Read(op.out.ids), -1), 8 - routes);
  }
}

TEST_F(Cuda, ReplaysFollowTheirInputsAndDecodeIsOneLaunch) {
  cudaDeviceProp properties = {};
  CheckCuda(cudaGetDeviceProperties(&properties, 0));
  for (const int64_t rows : {1, 16, 128, 1000, 5000, 20000}) {
    Operator op = CopiedTo(kGpu, Aligned(rows));
    const Graph graph(options_.stream, [&] { ASSERT_OK(RunOn(router_, op, options_)); });
    if (rows <= (properties.major >= 9 ? 128 : 16)) {
      EXPECT_EQ(graph.nodes(), 1) << rows;
    }
    for (int replay = 0; replay < 2; ++replay) {
      const Route fresh = Aligned(rows);
      ASSERT_OK(kernels::Copy(fresh.logits, std::get<Route>(op).logits, options_.stream));
      ASSERT_OK(kernels::Copy(fresh.bias, std::get<Route>(op).bias, options_.stream));
      graph.Replay();
      EXPECT_EQ(FirstDifference(op, fresh), "") << rows;
    }
  }
}

// Each kernel may start before the last has ended, and must still see its results and not its own.
TEST_F(Cuda, BackToBackCallsKeepTheirOrder) {
  for (const int64_t rows : {16, 1000, 5000}) {
    const std::array<Route, 2> steps = {Aligned(rows), Aligned(rows)};
    std::array<Operator, 2> calls = {CopiedTo(kGpu, steps[0]), CopiedTo(kGpu, steps[1])};
    std::get<Route>(calls[1]).out = std::get<Route>(calls[0]).out;
    std::vector<Operator> aligned(8, AlignBlockSize{.topk_ids = std::get<Route>(calls[0]).out.ids,
                                                    .num_experts = 256,
                                                    .block_size = 64});
    const Graph graph(options_.stream, [&] {
      for (size_t i = 0; i < aligned.size(); ++i) {
        ASSERT_OK(RunOn(router_, calls[i % 2], options_));
        ASSERT_OK(RunOn(router_, aligned[i], options_));
      }
    });
    graph.Replay();
    for (size_t i = 0; i < aligned.size(); ++i) {
      EXPECT_TRUE(Read(std::get<AlignBlockSize>(aligned[i]).out.sorted_token_ids) ==
                  ValuesOf(steps[i % 2].out.sorted_token_ids))
          << rows << " rows, step " << i;
    }
    EXPECT_EQ(FirstDifference(calls[1], steps[1]), "");
  }
}

TEST_F(Cuda, StreamsOfManyThreadsDoNotShareScratch) {
  std::vector<std::jthread> threads;
  threads.reserve(4);
  for (int thread = 0; thread < 4; ++thread) {
    threads.emplace_back([this, expected = Aligned(3000)] {
      const auto stream = OrDie(kernels::NewStream(kGpu));
      Operator op = CopiedTo(kGpu, expected);
      for (int call = 0; call < 20; ++call) ASSERT_OK(RunOn(router_, op, {.stream = stream.get()}));
      ASSERT_OK(kernels::Synchronize(kGpu, stream.get()));
      EXPECT_EQ(FirstDifference(op, expected), "");
    });
  }
}

TEST_F(Cuda, ACapturedPlanSeesUpdates) {
  Route call = {.logits = OnGpu(RowOf({0, 0}))};
  const Plan<Route> plan = OrDie(
      router_.MakePlan(Route{.config = {2, 1}, .logits = call.logits, .bias = VectorOf({0, 1})}));
  const Graph graph(options_.stream, [&] { call.out = OrDie(plan.Run(call, options_)); });
  graph.Replay();
  EXPECT_THAT(Read(call.out.ids), Are({1}));
  ASSERT_OK(plan.Update({.bias = VectorOf({1, 0})}, options_.stream));
  graph.Replay();
  EXPECT_THAT(Read(call.out.ids), Are({0}));
}

TEST_F(Cuda, WhatCannotBeCapturedIsRefusedAndTheCaptureGoesOn) {
  const TemporaryFolder folder;
  const auto server = OrDie(Server::Start({{"unix:" + folder.path() + "/s"}, {"cuda:0"}}));
  const Router remote = OrDie(Router::Connect(server->addresses()[0]));
  const Route on_host = Aligned(500);
  Operator op = CopiedTo(kGpu, on_host);
  const Graph graph(options_.stream, [&] {
    Route with_host_bias = std::get<Route>(op);
    with_host_bias.bias = on_host.bias;
    EXPECT_THAT(router_.Run(with_host_bias, options_),
                FailsWith(absl::StatusCode::kFailedPrecondition, "bias in host memory"));
    EXPECT_THAT(RunOn(remote, op, options_),
                FailsWith(absl::StatusCode::kFailedPrecondition, "a call to a server"));
    EXPECT_OK(remote.Run(on_host));  // The embedded server allocates and waits meanwhile.
    EXPECT_OK(RunOn(router_, op, options_));
  });
  graph.Replay();
  EXPECT_EQ(FirstDifference(op, on_host), "");
}

TEST_F(Cuda, BadTablesOnTheGpuGiveNoExpert) {
  const MapExperts::Outputs out = OrDie(
      router_.Run(MapExperts{.topk_ids = OnGpu(RowOf({0, 1, 2}, kInt32)),
                             .logical_to_physical_map = OnGpu(MatrixOf(1, {1 << 30, 0, 1}, kInt32)),
                             .logical_replica_count = OnGpu(VectorOf({1, 1 << 30, -5}, kInt32)),
                             .num_physical_experts = 2},
                  options_));
  EXPECT_THAT(Read(out.ids), Are({-1, -1, 1}));
  EXPECT_THAT(Read(out.load), Are({0, 1}));
}

TEST_F(Cuda, BadReplicasOnTheGpuGiveNoExpertByEitherChoice) {
  for (const ReplicaChoice choice : {ReplicaChoice::kHash, ReplicaChoice::kLeastLoaded}) {
    const MapExperts::Outputs out = OrDie(router_.Run(
        MapExperts{
            .topk_ids = OnGpu(RowOf({0, 1, 2, 3}, kInt32)),
            .logical_to_physical_map = OnGpu(MatrixOf(2, {1 << 30, 0, 0, 0, 1, 0, -7, 2}, kInt32)),
            .logical_replica_count = OnGpu(VectorOf({1, 1 << 30, -5, 2}, kInt32)),
            .num_physical_experts = 2,
            .replica_choice = choice,
            .ep_size = 2},
        options_));
    EXPECT_THAT(Read(out.ids), Are({-1, -1, 1, -1}));
    EXPECT_THAT(Read(out.load), Are({0, 1}));
  }
}

}  // namespace
}  // namespace moeroute::test
