#include "tests/lanes/fixture.h"

namespace moeroute::test {

void PrintTo(const Placement& placement, std::ostream* out) { *out << placement.name; }

void Lanes::SetUp() {
  SKIP_WITHOUT_GPUS(device().is_cuda() ? 1 : 0);
  StartServer();
  stream_ = OrDie(kernels::NewStream(device()));
  router_ = OrDie(Router::Connect(address_, {.timeout = absl::Seconds(2)}));
  prototype_ = RouteFor(Models()[0], 0, DType::kBfloat16, random_);
  prototype_.block_size = 8;
  plan_ = OrDie(router_.MakePlan(prototype_));
}

void Lanes::StartServer() {
  if (GetParam().embedded) {
    embedded_ = OrDie(Server::Start({{address_}, {device().ToString()}}));
  } else {
    server_.emplace(device().ToString(), address_);
  }
}

Lane Lanes::Open(absl::Duration timeout, OnTimeout on_timeout, int64_t max_tokens) {
  return OrDie(Lane::Open(router_, {*plan_}, {max_tokens, device(), timeout, on_timeout}));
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
INSTANTIATE_TEST_SUITE_P(, Lanes,
                         testing::Values(Placement{"HostClient"}, Placement{"GpuClient", kGpu},
                                         Placement{"GpuEmbedded", kGpu, true}),
                         [](const auto& info) { return info.param.name; });

}  // namespace moeroute::test
