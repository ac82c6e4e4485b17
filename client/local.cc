#include "client/router.h"
#include "kernels/engine/backend.h"
#include "kernels/engine/plan.h"
#include "kernels/status.h"
#include "memory/reaper.h"

namespace moeroute {
namespace {

class LocalPlan : public client::PlanRunner {
 public:
  explicit LocalPlan(std::shared_ptr<kernels::Plan> plan) : plan_(std::move(plan)) {}

  absl::Status Run(kernels::Operator& op, const CallOptions& options) override {
    ASSIGN_OR_RETURN(const Device device, plan_->Run(op, options));
    return kernels::KeepInGraph(device, options.stream,
                                [&] { return memory::ClientsReaper().Adopt(plan_); });
  }
  absl::Status Update(kernels::Operator changes, Stream stream) override {
    return plan_->Update(std::move(changes), stream);
  }
  std::shared_ptr<kernels::Plan> plan() const override { return plan_; }

 private:
  std::shared_ptr<kernels::Plan> plan_;
};

class LocalRouter : public client::RouterRunner {
 public:
  absl::Status Run(kernels::Operator& op, const CallOptions& options) override {
    return kernels::Run(op, options);
  }
  absl::StatusOr<std::shared_ptr<client::PlanRunner>> MakePlan(kernels::Operator prototype,
                                                               Stream stream) override {
    ASSIGN_OR_RETURN(auto plan, kernels::Plan::Create(std::move(prototype), stream));
    return std::make_shared<LocalPlan>(std::move(plan));
  }
};

}  // namespace

Router Router::Local() { return Router(std::make_shared<LocalRouter>()); }

}  // namespace moeroute
