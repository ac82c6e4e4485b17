// A stage that only this file knows runs on every back end and in lanes, served or not, once.
#include <gmock/gmock.h>

#include "kernels/engine/tensor_memory.h"
#include "lane/client/plain_lane.h"
#include "lane/server/poller.h"
#include "memory/cuda_vmm.h"
#include "memory/host.h"
#include "tests/reference/values.h"
#include "tests/support/calls.h"
#include "tests/support/matchers.h"
#include "tests/support/negate.h"
#include "tests/support/process.h"

namespace moeroute::test {
namespace {

const kernels::KernelLoader kLoader(LoadNegate);

struct NegateWeights final : kernels::Stage {
  absl::Status RunOnCpu(kernels::Execution& /*run*/) const override {
    for (float& weight : weights) weight = -weight;
    return absl::OkStatus();
  }
  absl::Status Launch(kernels::Execution& run) const override {
    return kernels::Launched(LaunchNegate(weights.data(), static_cast<int>(weights.size()),
                                          run.lane.only_if, run.queue));
  }

  std::span<float> weights;
};

void AddTheStage(kernels::Pipeline& pipeline) {
  const kernels::SelectArgs& select = pipeline.Find<kernels::SelectStage>()->args;
  pipeline.Add<NegateWeights>().weights = {select.weights,
                                           size_t{1} * select.rows * select.columns};
}

class NewStage : public testing::TestWithParam<Device> {
 protected:
  void SetUp() override {
    SKIP_WITHOUT_GPUS(GetParam().cuda_ordinal + 1);
    stream_ = OrDie(kernels::NewStream(GetParam()));
  }

  // One kernel selects and aligns so few rows, and a lane's wait would route them itself.
  Route Call(int64_t rows = 4) {
    Route call = RouteFor(Models()[0], rows, DType::kBfloat16, random_);
    call.block_size = 8;
    return call;
  }

  std::string Difference(const Route::Outputs& outputs, const Route& call) const {
    CHECK_OK(kernels::Synchronize(GetParam(), stream_.get()));
    const Route::Outputs expected = OrDie(Router::Local().Run(call));
    for (float& weight : std::span(expected.weights.as<float>(), expected.weights.size()))
      weight = -weight;
    return FirstDifference(Route{.out = outputs}, Route{.out = expected});
  }

  Random random_{1};
  std::shared_ptr<CUstream_st> stream_;
};

TEST_P(NewStage, RunsBehindTheOthersWhetherOrNotTheyAreFused) {
  for (const int64_t rows : {1, 16, 1000}) {
    const Route call = Call(rows);
    Operator placed = CopiedTo(GetParam(), call);
    ASSERT_OK(kernels::Run(placed, {stream_.get()}, std::nullopt, AddTheStage));
    EXPECT_EQ(Difference(std::get<Route>(placed).out, call), "") << rows;
  }
}

TEST_P(NewStage, RunsInALanesServerAndInItsFallback) {
  const Device device = GetParam();
  const Route call = Call();
  const lane::Layout layout =
      OrDie(lane::Layout::Create({OrDie(kernels::Plan::Create(call, nullptr, AddTheStage))}, 4, 0));
  const LaneOptions options = {4, device, absl::Milliseconds(100)};
  const std::shared_ptr<lane::SharedMemory> memory = OrDie(
      lane::SharedMemory::Create(layout, options, {},
                                 OrDie(device.is_cuda() ? memory::CreateVmm(layout.bytes(), device)
                                                        : memory::CreateHost(layout.bytes()))));
  const auto owner = OrDie(lane::Owner::Open<lane::PlainLane>({layout, options, memory}));
  const Route inputs = std::get<Route>(CopiedTo(device, Route{.logits = call.logits}));
  const auto step = [&] {
    EXPECT_EQ(Difference(OrDie(owner->Run(0, inputs, stream_.get())), call), "");
  };
  step();
  EXPECT_EQ(owner->stats().fallbacks, 1);

  // A resident kernel has no such stage, so it must leave these steps to the thread.
  lane::ServingDevice gpu = {
      .device = device, .stream = OrDie(kernels::NewStream(device)), .resident = true};
  if (device.is_cuda()) gpu.gpu = OrDie(kernels::InfoOf(device));
  const lane::ServingDevice* const server = device.is_cuda() ? &gpu : nullptr;
  const auto poller = OrDie(lane::Poller::Start(server));
  // Each side pins its own mapping.
  const memory::Region mailbox =
      OrDie(memory::ImportHost(memory->mailbox.descriptor, memory->mailbox.region.size));
  const auto served = poller->Serve(OrDie(lane::ServedLane::Open({.layout = layout,
                                                                  .timeout = options.timeout,
                                                                  .gpu = server,
                                                                  .tallies = {{}},
                                                                  .mailbox = mailbox,
                                                                  .data = memory->data.region})));
  EXPECT_TRUE(Eventually([&] {
    step();
    return owner->stats().served > 20;
  }));
  EXPECT_EQ(owner->stats().resident, 0);
}

INSTANTIATE_TEST_SUITE_P(, NewStage, testing::Values(Device::Cpu(), kGpu),
                         [](const auto& info) { return info.param.is_cuda() ? "Cuda" : "Cpu"; });

}  // namespace
}  // namespace moeroute::test
