#include "client/remote.h"
#include "kernels/cuda/runtime.h"
#include "kernels/engine/plan.h"
#include "transport/fork_guard.h"

namespace moeroute::client {
namespace {

using kernels::Field;
using kernels::Operator;

// The client keeps the plan too. So it knows the outputs' shapes, can make the plan again in a new
// session, and without a session sends the constants with each call. A gate's bits depend on the
// kind of device, so it runs a plan with one itself unless the server has the caller's kind.
class RemotePlan : public PlanRunner {
 public:
  RemotePlan(std::shared_ptr<RemoteRouter> router, std::shared_ptr<kernels::Plan> plan)
      : router_(std::move(router)), plan_(std::move(plan)) {}
  RemotePlan(const RemotePlan&) = delete;

  ~RemotePlan() override {
    if (transport::RefuseIfForked().ok()) Forget();
  }

  // 0 without a session.
  absl::StatusOr<uint64_t> IdOn(const std::shared_ptr<Connection>& connection) {
    if (!connection->link().has_session()) return 0;
    ASSIGN_OR_RETURN(const auto lock, connection->link().Lock(mutex_));
    if (outdated_.exchange(false)) Forget();
    if (known_to_.lock() == connection) return id_;
    RETURN_IF_ERROR(connection->dropped_plans().Await());
    ASSIGN_OR_RETURN(id_, connection->link().CreatePlan(plan_->Prototype()));
    known_to_ = connection;
    return id_;
  }

  absl::Status Run(Operator& op, const CallOptions& options) override {
    const transport::Deadline deadline;
    ASSIGN_OR_RETURN(const std::shared_ptr<Connection> connection, router_->Connect());
    std::string device_uuid = router_->options().device_uuid;
    if (plan_->has_gate()) {
      const Device own = kernels::DeviceOf(kernels::FieldsOf(op).GivenTensors(), options.device);
      const v1::Device* const alike = connection->link().OfKind(own, device_uuid);
      if (alike == nullptr) {
        RETURN_IF_ERROR(kernels::RefuseCapture(own, options.stream, "a call to a server"));
        return plan_->Run(op, options, /*wait=*/true).status();
      }
      device_uuid = alike->uuid();
    }
    RETURN_IF_ERROR(plan_->Bind(op));
    RETURN_IF_ERROR(kernels::PrepareCall(op, options, kernels::Checker::Tables::kTrust).status());
    ASSIGN_OR_RETURN(const uint64_t id, IdOn(connection));
    for (const Field& field : kernels::FieldsOf(op)) {
      if (id != 0 && field.role == kernels::Role::kConstant) field.tensor() = {};
    }
    return router_->Call(*connection, op, id, device_uuid, options.stream);
  }

  absl::Status Update(Operator changes, Stream stream) override {
    RETURN_IF_ERROR(transport::RefuseIfForked());
    RETURN_IF_ERROR(plan_->Update(changes, stream));
    const absl::Status told = Tell(changes);
    return absl::IsDeadlineExceeded(told) ? told : absl::OkStatus();
  }

  std::shared_ptr<kernels::Plan> plan() const override { return plan_; }

 private:
  // If the server misses it, the next call makes the plan again from the client's copy.
  absl::Status Tell(Operator& changes) {
    const auto lock = transport::Deadline::Lock(mutex_, router_->options().timeout);
    if (!lock.ok()) {
      outdated_ = true;
      return transport::At(router_->address(), lock.status());
    }
    const std::shared_ptr<Connection> connection = known_to_.lock();
    if (connection == nullptr) return absl::OkStatus();
    Operator updated = plan_->Constants();
    const kernels::FieldList changed = kernels::FieldsOf(changes).GivenTensors();
    for (const Field& field : kernels::FieldsOf(updated).GivenTensors()) {
      if (changed.Find(field.name) == nullptr) field.tensor() = {};
    }
    const absl::Status told = connection->link().UpdatePlan(id_, std::move(updated));
    if (!told.ok()) Forget();
    return told;
  }

  void Forget() {
    const std::shared_ptr<Connection> connection = std::exchange(known_to_, {}).lock();
    if (connection != nullptr) connection->dropped_plans().Add(id_);
  }

  std::shared_ptr<RemoteRouter> router_;
  std::shared_ptr<kernels::Plan> plan_;
  std::atomic<bool> outdated_ = false;
  std::timed_mutex mutex_;
  std::weak_ptr<Connection> known_to_;
  uint64_t id_ = 0;
};

}  // namespace

absl::StatusOr<std::shared_ptr<PlanRunner>> RemoteRouter::MakePlan(Operator prototype,
                                                                   Stream stream) {
  const transport::Deadline deadline;
  ASSIGN_OR_RETURN(const std::shared_ptr<Connection> connection, Connect());
  ASSIGN_OR_RETURN(auto kept, kernels::Plan::Create(std::move(prototype), stream));
  auto plan = std::make_shared<RemotePlan>(shared_from_this(), std::move(kept));
  RETURN_IF_ERROR(plan->IdOn(connection).status());
  return plan;
}

}  // namespace moeroute::client
