#include "tests/service/doomed_client.h"

#include <absl/strings/match.h>
#include <unistd.h>

#include <iostream>

#include "client/lane.h"
#include "client/shared_memory.h"
#include "kernels/engine/tensor_memory.h"
#include "tests/reference/values.h"
#include "tests/service/mixed_client.h"
#include "tests/support/calls.h"
#include "tests/support/matchers.h"

namespace moeroute::test {

void BeDoomedClient(const std::string& address, const std::string& memory) {
  if (absl::StrContains(memory, ':')) {
    MixedClient client(address, memory, kernels::GpuCount() > 0 ? kGpu : Device::Cpu(), getpid());
    std::cout << "ready\n" << std::flush;
    while (true) CHECK_EQ(client.Call(), "");
  }
  const Router router = OrDie(Router::Connect(address));
  if (memory == "lane") {
    const Route step = {.config = {2, 1}, .logits = RowOf({0, 1})};
    const Plan<Route> plan = OrDie(router.MakePlan(step));
    const Lane lane = OrDie(Lane::Open(router, {plan}, {1}));
    std::cout << "ready\n" << std::flush;
    while (true) CHECK_OK(lane.Run(plan, step).status());
  }
  Tensor logits =
      Tensor::Matrix(DType::kFloat32, 65536, 256, nullptr, memory == "host" ? Device::Cpu() : kGpu);
  if (memory != "none") {
    logits = OrDie(memory == "ipc" ? kernels::Allocate(logits, kGpu) : AllocateShared(logits));
    logits.shape[0] = 4;
    CHECK_OK(router.Run(TopkSigmoid{.gating_output = logits, .topk = 1}).status());
  }
  std::cout << "ready\n" << std::flush;
  while (true) pause();
}

}  // namespace moeroute::test
