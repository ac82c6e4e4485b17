#include "tests/service/faulty_server.h"

#include <absl/synchronization/notification.h>

#include <atomic>
#include <cstdio>

#include "kernels/cuda/runtime.h"
#include "kernels/engine/backend.h"
#include "server/command.h"

namespace moeroute::test {
namespace {

// Each is a count of experts.
constexpr int kHold = 77;
constexpr int kLetGo = 78;
constexpr int kBreak = 79;
constexpr int kHang = 80;

class FaultyBackend : public kernels::Backend {
 public:
  absl::Status Run(kernels::Operator& op, const kernels::RunOptions& options) override {
    const auto* order = std::get_if<Balanced>(&op);
    const int64_t kind = order != nullptr ? order->num_experts : 0;
    if (kind == kHold) {
      std::puts("holding");
      std::fflush(stdout);
      let_go_.WaitForNotificationWithTimeout(absl::Milliseconds(order->num_tokens));
    }
    if (kind == kLetGo) let_go_.Notify();
    if (kind == kHang) {
      hangs_ = true;
      return kernels::CudaStatus(cudaErrorLaunchTimeout, "launching a kernel");
    }
    if (hangs_ && std::holds_alternative<Route>(op))
      let_go_.WaitForNotificationWithTimeout(absl::Minutes(1));
    if (kind == kBreak) broken_ = true;
    return broken_ ? kernels::CudaStatus(cudaErrorIllegalAddress, "launching a kernel")
                   : real_.Run(op, options);
  }

  absl::Status Launch(const kernels::Pipeline& pipeline,
                      const kernels::RunOptions& options) override {
    return real_.Launch(pipeline, options);
  }
  absl::StatusOr<Tensor> Upload(const Tensor& from) override { return real_.Upload(from); }

 private:
  Backend& real_ = **Backend::For(Device::Cpu());
  absl::Notification let_go_;
  std::atomic<bool> broken_ = false;
  std::atomic<bool> hangs_ = false;
};

v1::BalancedRequest Order(int kind, int tokens = 1) {
  v1::BalancedRequest request;
  request.set_num_experts(kind);
  request.set_num_tokens(tokens);
  request.set_topk(1);
  request.set_ep_size(1);
  return request;
}

}  // namespace

int BeFaultyServer(int argc, char** argv) {
  kernels::Backend::ReplaceCpu(new FaultyBackend);
  return server::RunCommand(argc, argv);
}

v1::BalancedRequest HeldCall(int milliseconds) { return Order(kHold, milliseconds); }
v1::BalancedRequest LettingGoCall() { return Order(kLetGo); }
v1::BalancedRequest BreakingCall() { return Order(kBreak); }
v1::BalancedRequest HangingCall() { return Order(kHang); }

}  // namespace moeroute::test
