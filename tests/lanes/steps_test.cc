// Lanes whose server is well.
#include <list>
#include <thread>

#include "kernels/engine/tensor_memory.h"
#include "lane/protocol/mailbox.h"
#include "tests/lanes/fixture.h"
#include "tests/support/graph.h"

namespace moeroute::test {
namespace {

TEST_P(Lanes, AreServedWhereTheyDoNotTakeTurnsWithTheirServer) {
  const LaneStats stats = Open().stats();
  EXPECT_EQ(stats.server_device, Serving().ToString());
  EXPECT_EQ(stats.why_cpu.find("take turns") != std::string::npos, Serving() != GetParam().server);
}

TEST_P(Lanes, GiveTheLocalBitsForEveryKindOfStepAsTheirNumbersWrap) {
  const Route hashed = {.config = {.num_experts = 6,
                                   .topk = 2,
                                   .scoring_func = ScoringFunc::kSqrtSoftplus,
                                   .hash_routing = true},
                        .logits = MatrixOf(6, {}),
                        .ids_dtype = DType::kInt64,
                        .input_ids = VectorOf({}, DType::kInt64),
                        .tid2eid = MatrixOf(2, {0, 5, 3, 1, 2, 4}, DType::kInt32),
                        .ep_size = 2,
                        .dispatch_layout = true,
                        .dispatch_plan = true};
  const Plan<Route> second = OrDie(router_.MakePlan(hashed));
  const Lane lane = Open({*plan_, second}, {300, {}, kPatient});
  constexpr int kSteps = 150;
  constexpr int kEarlierSteps = (1 << lane::kSequenceBits) - kSteps / 2;
  const Route first = std::get<Route>(CopiedTo(device(), Inputs(1)));
  for (int step = 0; step < kEarlierSteps; ++step)
    ASSERT_OK(lane.Run(*plan_, first, stream_.get()));
  for (int step = 0; step < kSteps; ++step) {
    const int64_t rows = std::array{0, 1, 5, 16, 300}[random_() % 5];
    Values small(rows);
    for (double& value : small) value = static_cast<double>(random_() % 4);
    Route inputs = Inputs(rows);
    if (random_() % 2 == 0)
      inputs.live_rows = VectorOf({static_cast<double>(random_() % 20) - 1}, DType::kInt32);
    if (random_() % 3 == 0) inputs.is_padding = VectorOf(small, DType::kUint8);
    if (step % 3 != 0) {
      ASSERT_EQ(Step(lane, inputs), "") << step;
    } else {
      inputs.logits = NormalMatrix(random_, rows, 6, DType::kFloat32);
      inputs.input_ids = VectorOf(small, step % 2 == 0 ? DType::kInt32 : DType::kInt64);
      ASSERT_EQ(Step(lane, second, hashed, inputs), "") << step;
    }
  }
  EXPECT_EQ(lane.stats().served, kEarlierSteps + kSteps);
  EXPECT_EQ(lane.stats().fallbacks, 0);
}

TEST_P(Lanes, TakeTheirOwnLogitsOrASliceOfAWiderBuffer) {
  const Lane lane = Open();
  const Route inputs = Inputs(7);
  const Tensor own = OrDie(lane.Logits(*plan_, 7));
  ASSERT_OK(kernels::Copy(inputs.logits, own, stream_.get()));
  EXPECT_EQ(Difference(OrDie(lane.Run(*plan_, {.logits = own}, stream_.get())), prototype_, inputs),
            "");
  const Tensor wide = NormalMatrix(random_, 7, 264, DType::kBfloat16);
  for (const int offset : {1, 8}) {
    const auto slice = [offset](Tensor tensor) {
      tensor.row_stride = std::exchange(tensor.shape[1], 256);
      tensor.data = tensor.as<uint16_t>() + offset;
      return Route{.logits = tensor};
    };
    const Route placed = slice(OrDie(kernels::Clone(wide, device(), nullptr)));
    EXPECT_EQ(Difference(OrDie(lane.Run(*plan_, placed, stream_.get())), prototype_, slice(wide)),
              "");
  }
}

TEST_P(Lanes, FollowAPlansUpdates) {
  const Lane lane = Open();
  for (int turn = 0; turn < 3; ++turn) {
    prototype_.bias = NormalVector(random_, 256, 1);
    ASSERT_OK(plan_->Update({.bias = prototype_.bias}, stream_.get()));
    EXPECT_EQ(Step(lane, Inputs(4)), "");
  }
  EXPECT_EQ(lane.stats().served, 3);
}

TEST_P(Lanes, TakeANewPlacementBetweenSteps) {
  // A mixture of the two would give id 1 or 2 to the second token.
  const auto placement = [](bool first) {
    return Route{
        .logical_to_physical_map = RowOf(first ? Values{0, 1} : Values{2, 3}, DType::kInt32),
        .logical_replica_count = VectorOf({first ? 1.0 : 2.0}, DType::kInt32)};
  };
  Route prototype = placement(true);
  prototype.config = {1, 1};
  prototype.logits = MatrixOf(1, Values(16));
  prototype.num_physical_experts = 4;
  const Plan<Route> plan = OrDie(router_.MakePlan(prototype));
  const Lane lane = ForGraphs(Open({plan}, {16, {}, kPatient}));
  const Route placed = std::get<Route>(CopiedTo(device(), Route{.logits = prototype.logits}));
  Route::Outputs outputs;
  const auto run = [&] { outputs = OrDie(lane.Run(plan, placed, stream_.get())); };
  std::optional<Graph> graph;
  if (device().is_cuda()) graph.emplace(stream_.get(), run);
  const std::jthread updater([&](const std::stop_token& stop) {
    for (bool first = false; !stop.stop_requested(); first = !first)
      CHECK_OK(plan.Update(placement(first)));
  });
  Values replicated;
  for (int token = 0; token < 16; ++token) replicated.push_back(2 + token % 2);
  int changes = 0;
  Values last(16);
  EXPECT_TRUE(Eventually([&] {
    for (int step = 0; step < 100; ++step) {
      graph ? graph->Replay() : run();
      const Values ids = ValuesOf(OrDie(kernels::Clone(outputs.ids, Device::Cpu(), stream_.get())));
      EXPECT_THAT(ids, testing::AnyOf(Values(16), replicated));
      changes += std::exchange(last, ids) != ids ? 1 : 0;
    }
    return changes >= 50 || HasFailure();
  }));
}

// With a server's stream they stay within CUDA's default of eight hardware queues.
TEST_P(Lanes, AreAllServedWhenSixAreBusyAtOnce) {
  struct Client {
    Lane lane;
    Route inputs;
    Route placed;
    std::shared_ptr<CUstream_st> stream;
    Route::Outputs outputs;
    std::optional<Graph> graph;
  };
  constexpr int kSteps = 20;
  constexpr int kReplays = 10;
  std::list<Client> clients;
  const auto run = [&](Client& client) {
    for (int step = 0; step < kSteps; ++step)
      client.outputs = OrDie(client.lane.Run(*plan_, client.placed, client.stream.get()));
  };
  for (int rows = 11; rows <= 16; ++rows) {
    const Route inputs = Inputs(rows);
    Client& client =
        clients.emplace_back(ForGraphs(Open()), inputs, std::get<Route>(CopiedTo(device(), inputs)),
                             OrDie(kernels::NewStream(device())));
    if (device().is_cuda()) client.graph.emplace(client.stream.get(), [&] { run(client); });
  }
  std::vector<std::jthread> threads;
  for (Client& client : clients) {
    threads.emplace_back([&] {
      for (int replay = 0; replay < kReplays; ++replay)
        client.graph ? client.graph->Replay() : run(client);
    });
  }
  threads.clear();
  for (const Client& client : clients) {
    EXPECT_EQ(Difference(client.outputs, prototype_, client.inputs), "");
    EXPECT_EQ(client.lane.stats().served, kSteps * kReplays);
  }
}

TEST_P(Lanes, RefuseBadCallsAndGoOn) {
  EXPECT_THAT(Lane::Open(Router::Local(), {*plan_}, {4}),
              IsInvalid("must be connected over a Unix socket, got a local one"));
  EXPECT_THAT(Lane::Open(router_, {}, {4}), IsInvalid("the number of plans must be between 1 and"));
  EXPECT_THAT(Lane::Open(router_, {*plan_}, {65537}),
              IsInvalid("max_tokens must be between 1 and the limit (65536), got 65537"));
  EXPECT_THAT(Lane::Open(router_, {*plan_}, {4, {}, absl::ZeroDuration()}),
              IsInvalid("timeout must be between 1ms and 10s, got 0"));
  const Lane lane = Open();
  const auto submit = [&](const Route& inputs) {
    return lane.Submit(*plan_, inputs, stream_.get());
  };
  const Route good = std::get<Route>(CopiedTo(device(), Inputs(2)));
  EXPECT_THAT(lane.Wait(), FailsWith(absl::StatusCode::kFailedPrecondition, "no step to wait for"));
  EXPECT_THAT(submit(Inputs(17)),
              IsInvalid("logits must have at most max_tokens (16) rows, got 17"));
  EXPECT_THAT(
      submit({.logits = RowOf({0})}),
      IsInvalid(
          "logits must be bfloat16 [1, 256] for this plan and row count, got float32 [1, 1]"));
  EXPECT_THAT(submit({.logits = good.logits, .bias = prototype_.bias}),
              IsInvalid("bias must not be given to a lane"));
  EXPECT_THAT(submit({.logits = good.logits, .live_rows = VectorOf({1})}),
              IsInvalid("live_rows must be int32 [1]"));
  EXPECT_THAT(lane.Submit(OrDie(router_.MakePlan(prototype_)), good),
              IsInvalid("plan must be one that the lane was opened with"));
  if (device().is_cuda()) {
    EXPECT_THAT(submit(Inputs(2)),
                IsInvalid("logits must be on the lane's device (cuda:0), got cpu"));
  }
  ASSERT_OK(submit(good));
  EXPECT_THAT(submit(good), FailsWith(absl::StatusCode::kFailedPrecondition, "one step at a time"));
  EXPECT_OK(lane.Wait(stream_.get()));
  EXPECT_EQ(Step(lane, Inputs(3)), "");
}

TEST_P(Lanes, AHundredThousandReplaysOfTwoMicroBatchesMatchTheLocalCall) {
  if (!device().is_cuda()) GTEST_SKIP() << "needs a lane on a GPU: the host has no graphs";
  constexpr int kCases = 50;
  Stream stream = stream_.get();
  const std::array lanes = {Open(), Open()};
  std::vector<Route> cases;
  std::vector<Route::Outputs> expected;
  for (int i = 0; i < kCases; ++i) {
    Route call = prototype_;
    call.logits = Inputs(16).logits;
    call.live_rows = VectorOf({static_cast<double>(i % 17)}, DType::kInt32);
    expected.push_back(OrDie(Router::Local().Run(call)));
    cases.push_back(
        std::get<Route>(CopiedTo(kGpu, Route{.logits = call.logits, .live_rows = call.live_rows})));
  }
  const std::array inputs = {std::get<Route>(CopiedTo(kGpu, cases[0])),
                             std::get<Route>(CopiedTo(kGpu, cases[0]))};
  std::array<Route::Outputs, 2> outputs;
  const Graph graph(stream, [&] {
    for (int i = 0; i < 2; ++i) CHECK_OK(lanes[i].Submit(*plan_, inputs[i], stream));
    for (int i = 0; i < 2; ++i) outputs[i] = OrDie(lanes[i].Wait(stream));
  });

  // A lane's outputs lie together, so one copy keeps a replay's.
  const auto offset_of = [&](const Tensor& output) {
    return output.as<char>() - outputs[0].weights.as<char>();
  };
  const int64_t bytes = offset_of(outputs[0].num_tokens_post_pad) + 4;
  const Tensor kept =
      OrDie(kernels::Allocate(Tensor::Matrix(DType::kUint8, int64_t{2} * kCases, bytes), kGpu));
  for (int round = 0; round < 100000 / kCases; ++round) {
    const auto case_of = [round](int replay, int lane) {
      return (replay + lane * (1 + round)) % kCases;
    };
    for (int replay = 0; replay < kCases; ++replay) {
      for (int i = 0; i < 2; ++i) {
        CHECK_OK(kernels::Copy(cases[case_of(replay, i)].logits, inputs[i].logits, stream));
        CHECK_OK(kernels::Copy(cases[case_of(replay, i)].live_rows, inputs[i].live_rows, stream));
      }
      graph.Launch();
      for (int i = 0; i < 2; ++i) {
        CheckCuda(cudaMemcpyAsync(kept.as<char>() + (2 * replay + i) * bytes,
                                  outputs[i].weights.data, bytes, cudaMemcpyDefault, stream));
      }
    }
    // Not inside a copy to the host: that would keep an embedded server from launching.
    ASSERT_OK(kernels::Synchronize(kGpu, stream));
    ASSERT_EQ(lanes[0].stats().fallbacks + lanes[1].stats().fallbacks, 0) << "round " << round;
    const Tensor seen = OrDie(kernels::Clone(kept, Device::Cpu(), stream));
    for (int step = 0; step < 2 * kCases; ++step) {
      using Out = Route::Outputs;
      for (const auto member : {&Out::weights, &Out::ids, &Out::sorted_token_ids, &Out::experts_ids,
                                &Out::num_tokens_post_pad}) {
        const Tensor& wanted = expected[case_of(step / 2, step % 2)].*member;
        ASSERT_EQ(std::memcmp(seen.as<char>() + step * bytes + offset_of(outputs[0].*member),
                              wanted.data, wanted.span_bytes()),
                  0)
            << "round " << round << ", step " << step;
      }
    }
  }
  for (const Lane& lane : lanes) {
    EXPECT_EQ(lane.stats().served, 100000);
    EXPECT_EQ(lane.stats().resident > 50000, GetParam().resident) << lane.stats().resident;
  }
}

}  // namespace
}  // namespace moeroute::test
