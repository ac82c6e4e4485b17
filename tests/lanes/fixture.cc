#include "tests/lanes/fixture.h"

namespace moeroute::test {

void PrintTo(const LaneSetup& setup, std::ostream* out) { *out << setup.name; }

void Lanes::SetUp() {
  SKIP_WITHOUT_GPUS(std::max(device().cuda_ordinal, GetParam().server.cuda_ordinal) + 1);
  if (GetParam().resident && !GetParam().embedded && !kernels::UnderMps())
    GTEST_SKIP() << "needs MPS";
  StartServer();
  stream_ = OrDie(kernels::NewStream(device()));
  const bool chooses = !device().is_cuda() && GetParam().server.is_cuda();
  router_ = OrDie(Router::Connect(
      address_, {absl::Seconds(2), chooses ? OrDie(kernels::GpuUuid(GetParam().server)) : ""}));
  prototype_ = RouteFor(Models()[0], 0, DType::kBfloat16, random_);
  prototype_.block_size = 8;
  plan_ = OrDie(router_.MakePlan(prototype_));
}

ServerOptions Lanes::OptionsFor(const std::string& address) {
  return {{address}, {GetParam().server.ToString()}, GetParam().resident};
}

void Lanes::StartServer() {
  if (GetParam().embedded) {
    embedded_ = OrDie(Server::Start(OptionsFor(address_)));
  } else {
    server_.emplace(GetParam().server.ToString(), address_, std::vector<std::string>(),
                    std::vector<std::string>(GetParam().resident ? 1 : 0, "--resident"));
  }
}

void Lanes::StopServer() {
  embedded_.reset();
  server_.reset();
}

Device Lanes::Serving() {
  const bool takes_turns =
      device() == GetParam().server && !GetParam().embedded && !kernels::UnderMps();
  return takes_turns ? Device::Cpu() : GetParam().server;
}

Lane Lanes::Open(const std::vector<Plan<Route>>& plans, LaneOptions options) {
  options.device = device();
  options.pinned = GetParam().pinned;
  return OrDie(Lane::Open(router_, plans, options));
}

Lane Lanes::Open(absl::Duration timeout, OnTimeout on_timeout, int64_t max_tokens) {
  return Open({*plan_}, {max_tokens, {}, timeout, on_timeout});
}

Route Lanes::Inputs(int64_t rows) {
  return {.logits = NormalMatrix(random_, rows, 256, DType::kBfloat16)};
}

std::string Lanes::Step(const Lane& lane, const Plan<Route>& plan, Route prototype,
                        const Route& inputs) {
  const Route placed = std::get<Route>(CopiedTo(device(), inputs));
  return Difference(OrDie(lane.Run(plan, placed, stream_.get())), std::move(prototype), inputs);
}

std::string Lanes::Difference(const Route::Outputs& outputs, Route prototype, const Route& inputs) {
  CHECK_OK(kernels::Synchronize(device(), stream_.get()));
  for (const auto member :
       {&Route::logits, &Route::live_rows, &Route::is_padding, &Route::input_ids}) {
    prototype.*member = inputs.*member;
  }
  return FirstDifference(Route{.out = outputs},
                         Route{.out = OrDie(Router::Local().Run(prototype))});
}

// Under MPS, GpuClient's server serves on the GPU; otherwise on the CPU.
INSTANTIATE_TEST_SUITE_P(
    , Lanes,
    testing::Values(
        LaneSetup{"HostClient"}, LaneSetup{"HostClientOfAGpu", {}, kGpu},
        LaneSetup{"GpuClient", kGpu, kGpu},
        LaneSetup{.name = "GpuEmbedded", .device = kGpu, .server = kGpu, .embedded = true},
        LaneSetup{
            .name = "GpuPinned", .device = kGpu, .server = kGpu, .embedded = true, .pinned = true},
        LaneSetup{.name = "GpuResident",
                  .device = kGpu,
                  .server = kGpu,
                  .embedded = true,
                  .resident = true},
        LaneSetup{.name = "GpuResidentUnderMps", .device = kGpu, .server = kGpu, .resident = true},
        LaneSetup{"TwoGpus", kGpu, Device::Cuda(1)},
        LaneSetup{
            .name = "TwoGpusPinned", .device = kGpu, .server = Device::Cuda(1), .pinned = true}),
    [](const auto& info) { return info.param.name; });

}  // namespace moeroute::test
