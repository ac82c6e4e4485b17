// The resident kernel.
#include <absl/time/clock.h>

#include "kernels/engine/tensor_memory.h"
#include "lane/protocol/layout.h"
#include "lane/server/resident_kernel.h"
#include "tests/lanes/fixture.h"
#include "tests/support/graph.h"

namespace moeroute::test {
namespace {

#define SKIP_UNLESS_RESIDENT() \
  if (!GetParam().resident) GTEST_SKIP() << "needs a lane with a resident kernel"

TEST_P(Lanes, AResidentKernelGivesEveryModelsBitsAtEveryStage) {
  SKIP_UNLESS_RESIDENT();
  std::vector<Route> prototypes;
  std::vector<Plan<Route>> plans;
  for (const Model& model : Models()) {
    Route route = RouteFor(
        model, 0, prototypes.size() % 2 == 0 ? DType::kBfloat16 : DType::kFloat32, random_);
    const size_t stages = prototypes.size() % 4;
    route.block_size = stages != 0 ? 16 : 0;
    route.ep_size = stages >= 2 ? 4 : 0;
    route.record_load = route.dispatch_layout = stages == 2;
    route.dispatch_plan = stages == 3;
    route.num_shared_experts = stages == 3 ? 1 : 0;
    plans.push_back(OrDie(router_.MakePlan(route)));
    prototypes.push_back(route);
  }
  const Lane lane = Open(plans, {128, {}, absl::Milliseconds(20)});
  for (size_t i = 0; i < plans.size(); ++i) {
    for (const int64_t rows : {1, 20, 128}) {
      const Tensor& shape = prototypes[i].logits;
      const auto fresh = [&] {
        return Route{.logits = NormalMatrix(random_, rows, shape.columns(), shape.dtype)};
      };
      const Route placed = std::get<Route>(CopiedTo(device(), fresh()));
      const uint64_t before = lane.stats().resident;
      // The host serves a step's first request. Each is waited for only once it has been answered,
      // since a sanitizer runs one kernel at a time.
      for (int turn = 0; turn < 20 && lane.stats().resident == before; ++turn) {
        const Route inputs = fresh();
        ASSERT_OK(kernels::Copy(inputs.logits, placed.logits, stream_.get()));
        ASSERT_OK(lane.Submit(plans[i], placed, stream_.get()));
        absl::SleepFor(absl::Milliseconds(2));
        ASSERT_EQ(Difference(OrDie(lane.Wait(stream_.get())), prototypes[i], inputs), "")
            << Models()[i].name << ", " << rows << " rows";
      }
      // More rows may have too many routes for it.
      EXPECT_TRUE(rows > 20 || lane.stats().resident > before) << Models()[i].name;
    }
  }
  EXPECT_EQ(lane.stats().refused, 0);
}

TEST_P(Lanes, AResidentKernelLetsRpcsUpdatesAndSynchronisationThrough) {
  SKIP_UNLESS_RESIDENT();
  const Lane lane = ForGraphs(Open());
  const Route inputs = Inputs(4);
  const Route placed = std::get<Route>(CopiedTo(device(), inputs));
  const Route other = std::get<Route>(CopiedTo(device(), Inputs(4)));
  Route::Outputs outputs;
  const Graph graph(stream_.get(), [&] {
    for (int step = 0; step < 100; ++step)
      outputs = OrDie(lane.Run(*plan_, step < 99 ? other : placed, stream_.get()));
  });
  for (int turn = 0; turn < 20; ++turn) {
    for (int replay = 0; replay < 5; ++replay) graph.Launch();
    EXPECT_EQ(
        ValuesOf(OrDie(router_.Run(TopkSoftmax{.gating_output = RowOf({0, 1}), .topk = 1})).ids),
        Values{1});
    CheckCuda(cudaDeviceSynchronize());
    EXPECT_EQ(Difference(outputs, prototype_, inputs), "");
    prototype_.bias = NormalVector(random_, 256, 1);
    ASSERT_OK(plan_->Update({.bias = prototype_.bias}, stream_.get()));
  }
  EXPECT_EQ(lane.stats().served, 10000);
  EXPECT_GT(lane.stats().resident, 5000);
}

TEST_P(Lanes, AResidentKernelServesStepsThatItDoesNotExpect) {
  SKIP_UNLESS_RESIDENT();
  struct Step {
    size_t lane;
    size_t plan;
    Route inputs;
    Route placed;
    Tensor ids;
  };
  std::vector<Route> prototypes;
  std::vector<Plan<Route>> plans;
  for (const size_t model : {0, 0, 3}) {
    prototypes.push_back(RouteFor(Models()[model], 0, DType::kBfloat16, random_));
    prototypes.back().block_size = 8;
    plans.push_back(OrDie(router_.MakePlan(prototypes.back())));
  }
  const std::array lanes = {ForGraphs(Open(plans, {16, {}, kPatient})),
                            ForGraphs(Open(plans, {16, {}, kPatient}))};
  std::vector<Step> steps;
  for (size_t i = 0; i < 120; ++i) {
    // The first half go through the plans in order.
    const bool orderly = i < 60;
    const size_t plan = (orderly ? i : random_()) % plans.size();
    const int64_t rows = orderly || random_() % 2 == 0 ? 16 : 3;
    const Route inputs = {
        .logits = NormalMatrix(random_, rows, prototypes[plan].logits.columns(), DType::kBfloat16)};
    steps.push_back(
        {orderly ? 0 : random_() % 2, plan, inputs, std::get<Route>(CopiedTo(kGpu, inputs)),
         OrDie(kernels::Allocate(Tensor::Matrix(DType::kInt32, rows, prototypes[plan].config.topk),
                                 kGpu))});
  }
  const Graph graph(stream_.get(), [&] {
    for (const Step& step : steps) {
      const Route::Outputs outputs =
          OrDie(lanes[step.lane].Run(plans[step.plan], step.placed, stream_.get()));
      CHECK_OK(kernels::Copy(outputs.ids, step.ids, stream_.get()));
    }
  });
  for (int replay = 0; replay < 10; ++replay) graph.Replay();
  for (const Step& step : steps) {
    Route call = prototypes[step.plan];
    call.logits = step.inputs.logits;
    EXPECT_EQ(ValuesOf(OrDie(kernels::Clone(step.ids, Device::Cpu(), nullptr))),
              ValuesOf(OrDie(Router::Local().Run(call)).ids));
  }
  EXPECT_GT(lanes[0].stats().resident + lanes[1].stats().resident, 1000);
}

TEST(Resident, FitsTheSharedMemoryOfEachArchitecture) {
  // sm_86 and sm_89, sm_120, sm_80, and sm_90.
  for (const kernels::GpuInfo gpu : {kernels::GpuInfo{84, 99 << 10, false},
                                     {170, 99 << 10, true},
                                     {108, 163 << 10, false},
                                     {132, 227 << 10, true}}) {
    EXPECT_LE(lane::ResidentSharedBytes(gpu), gpu.max_shared_bytes);
    Random random(1);
    for (const Model& model : Models()) {
      Route route = RouteFor(model, 0, DType::kBfloat16, random);
      route.block_size = 16;
      auto layout =
          OrDie(lane::Layout::Create({OrDie(kernels::Plan::Create(route, nullptr))}, 128, 0));
      const bool takes_most = gpu.max_shared_bytes > 200 << 10 && &model == Models().data();
      const lane::Request request = {0, takes_most ? 128U : gpu.has_clusters ? 16U : 2U};
      const kernels::FusedStages step =
          OrDie(OrDie(layout.FrameOf(request))->Fused(nullptr)).value();
      EXPECT_THAT(lane::MakeJob(request, step.select, step.groups, {}, gpu),
                  testing::SizeIs(lane::JobBytes()))
          << model.name;
    }
  }
}

TEST(Resident, IsRefusedWithoutAGpu) {
  EXPECT_THAT(Server::Start({{"127.0.0.1:0"}, {"cpu"}, true}),
              IsInvalid("resident needs a GPU among the devices, got cpu"));
}

TEST(Resident, IsRefusedWhereItWouldTakeTurnsWithItsClients) {
  if (kernels::UnderMps()) GTEST_SKIP() << "needs to run without MPS";
  EXPECT_EQ(Process({ServerProgram(), "--resident", "--listen=127.0.0.1:0"})
                .AwaitLine("resident needs MPS or an embedded server, got ")
                .substr(0, 7),
            "neither");
}

}  // namespace
}  // namespace moeroute::test
