#include "client/lane.h"

#include <algorithm>

#include "client/fork_guard.h"
#include "client/lane/registration.h"
#include "client/remote.h"
#include "kernels/cuda/runtime.h"
#include "kernels/engine/tensor_memory.h"
#include "memory/cuda_vmm.h"
#include "memory/host.h"

namespace moeroute {
namespace {

using client::LaneEnd;

// Why the server cannot serve a lane on this GPU there; empty if it can.
std::string WhyNotOn(Device gpu, const client::Link& link) {
  const v1::Device* device = link.OnServer(gpu);
  if (device == nullptr) return "the server does not use this GPU";
  if (device->context() == kernels::ContextName(gpu)) return "";
  return "the client and the server would take turns on the GPU; embed the server, or run both "
         "under MPS";
}

absl::StatusOr<std::shared_ptr<client::LaneMemory>> CreateMemory(int64_t bytes,
                                                                 Device server_device) {
  client::LaneMemory memory;
  ASSIGN_OR_RETURN(memory.mailbox, memory::CreateHost(sizeof(proto::Mailbox)));
  memory.header() = {};
  ASSIGN_OR_RETURN(memory.data, server_device.is_cuda() ? memory::CreateVmm(bytes, server_device)
                                                        : memory::CreateHost(bytes));
  const proto::Word answer;
  RETURN_IF_ERROR(kernels::WriteBytes(&answer, sizeof(answer), memory.start(), server_device));
  return std::make_shared<client::LaneMemory>(std::move(memory));
}

kernels::FieldList FieldsOf(Route& call) {
  kernels::FieldList fields;
  kernels::ListFields(call, fields);
  return fields;
}

// Against `expected`, the lane's own tensor for it.
absl::Status CheckInput(const kernels::Field& given, const Tensor& expected, Device device) {
  const Tensor& tensor = given.tensor();
  const bool may_be_given = expected.given() && given.role != kernels::Role::kOutput;
  if (!tensor.given() && (!may_be_given || given.name == "live_rows")) return absl::OkStatus();
  if (!may_be_given)
    return Invalid("%s must not be given to a lane with this plan, got %s", given.name,
                   tensor.ToString());
  const DType dtype =
      given.name == "is_padding" && tensor.dtype == DType::kBool ? DType::kUint8 : tensor.dtype;
  if (dtype != expected.dtype || tensor.rank != expected.rank || tensor.rows() != expected.rows() ||
      tensor.columns() != expected.columns()) {
    return Invalid("%s must be %s for this plan and row count, got %s", given.name,
                   expected.ToString(), tensor.ToString());
  }
  if (tensor.device == device) return kernels::CheckTensor(given);
  return Invalid("%s must be on the lane's device (%s), got %s", given.name, device.ToString(),
                 tensor.device.ToString());
}

}  // namespace

struct Lane::Parts {
  absl::StatusOr<proto::Step> StepOf(const Plan<Route>& plan, int64_t rows) const {
    const auto found = std::ranges::find(plans, plan.runner_);
    if (found == plans.end())
      return Invalid("plan must be one that the lane was opened with, got another");
    if (rows < 0 || rows > layout.max_tokens()) {
      return Invalid("logits must have at most max_tokens (%d) rows, got %d", layout.max_tokens(),
                     rows);
    }
    return proto::Step{static_cast<uint32_t>(found - plans.begin()), static_cast<uint32_t>(rows)};
  }

  std::vector<std::shared_ptr<client::PlanRunner>> plans;
  Device device;
  std::string why_cpu;
  std::shared_ptr<const client::LaneMemory> memory;
  proto::LaneLayout layout;
  std::unique_ptr<LaneEnd> end;
  std::shared_ptr<client::Registration> registration;
  std::optional<proto::Step> submitted;
};

absl::StatusOr<Lane> Lane::Open(const Router& router, const std::vector<Plan<Route>>& plans,
                                const LaneOptions& options) {
  RETURN_IF_ERROR(client::RefuseIfForked());
  RETURN_IF_ERROR(proto::CheckLaneTimeout(options.timeout));
  RETURN_IF_ERROR(kernels::DeviceScope(options.device).status());
  const auto* remote = dynamic_cast<const client::RemoteRouter*>(router.runner_.get());
  if (remote == nullptr || !remote->address().is_unix()) {
    return Invalid("a lane's router must be connected over a Unix socket, got %s",
                   remote == nullptr ? "a local one" : remote->address().ToString());
  }
  // A forked child has none of the lane's threads, and must leave it alone.
  const std::shared_ptr<Parts> parts(new Parts{.device = options.device}, [](const Parts* ended) {
    if (client::RefuseIfForked().ok()) delete ended;
  });
  proto::LaneLayout::Plans kept;
  for (const Plan<Route>& plan : plans) {
    parts->plans.push_back(plan.runner_);
    kept.push_back(plan.runner_->plan());
  }
  ASSIGN_OR_RETURN(parts->layout, proto::LaneLayout::Create(kept, options.max_tokens));

  auto link = std::make_unique<client::Link>(remote->address(), remote->timeout());
  RETURN_IF_ERROR(link->Open());
  if (options.device.is_cuda()) parts->why_cpu = WhyNotOn(options.device, *link);
  const Device server_device = parts->why_cpu.empty() ? options.device : Device::Cpu();
  ASSIGN_OR_RETURN(parts->memory, CreateMemory(parts->layout.bytes(), server_device));
  ASSIGN_OR_RETURN(parts->end, (options.device.is_cuda() ? LaneEnd::OnGpu : LaneEnd::OnHost)(
                                   *parts->memory, options, parts->layout));
  client::Registration::Details details = {remote->address(),
                                           remote->timeout(),
                                           parts->memory,
                                           link->UuidOnServer(server_device),
                                           kept,
                                           options};
  ASSIGN_OR_RETURN(parts->registration,
                   client::Registration::Start(std::move(details), std::move(link)));
  for (const std::shared_ptr<client::PlanRunner>& plan : parts->plans) {
    plan->Watch([registration = std::weak_ptr(parts->registration)](const kernels::Plan& updated) {
      const std::shared_ptr<client::Registration> alive = registration.lock();
      if (alive != nullptr) alive->Updated(updated);
      return alive != nullptr;
    });
  }
  return Lane(parts);
}

absl::StatusOr<Tensor> Lane::Logits(const Plan<Route>& plan, int64_t rows) const {
  ASSIGN_OR_RETURN(proto::Step step, parts_->StepOf(plan, rows));
  step.input_ids_dtype = static_cast<uint32_t>(DType::kInt64);
  ASSIGN_OR_RETURN(const proto::Frame* const frame, parts_->layout.FrameOf(step));
  return frame->call.logits;
}

absl::Status Lane::Submit(const Plan<Route>& plan, const Route& inputs, Stream stream) const {
  RETURN_IF_ERROR(client::RefuseIfForked());
  if (parts_->submitted)
    return absl::FailedPreconditionError(
        "a lane takes one step at a time: wait for the last one first");
  ASSIGN_OR_RETURN(proto::Step step, parts_->StepOf(plan, inputs.logits.rows()));
  step.has_padding = inputs.is_padding.given();
  step.input_ids_dtype =
      static_cast<uint32_t>(inputs.input_ids.given() ? inputs.input_ids.dtype : DType::kInt64);
  ASSIGN_OR_RETURN(const proto::Frame* const frame, parts_->layout.FrameOf(step));
  // Neither is changed.
  const kernels::FieldList given = FieldsOf(const_cast<Route&>(inputs));
  const kernels::FieldList own = FieldsOf(const_cast<Route&>(frame->call));
  for (size_t i = 0; i < given.size(); ++i) {
    if (given[i].role != kernels::Role::kParameter)
      RETURN_IF_ERROR(CheckInput(given[i], own[i].tensor(), parts_->device));
  }
  RETURN_IF_ERROR(parts_->end->Submit(step, *frame, inputs, stream));
  parts_->submitted = step;
  return absl::OkStatus();
}

absl::StatusOr<Route::Outputs> Lane::Wait(Stream stream) const {
  RETURN_IF_ERROR(client::RefuseIfForked());
  const std::optional<proto::Step> step = std::exchange(parts_->submitted, std::nullopt);
  if (!step)
    return absl::FailedPreconditionError("a lane has no step to wait for: submit one first");
  ASSIGN_OR_RETURN(const proto::Frame* const frame, parts_->layout.FrameOf(*step));
  RETURN_IF_ERROR(parts_->end->Wait(*frame, stream));
  return frame->call.out;
}

absl::StatusOr<Route::Outputs> Lane::Run(const Plan<Route>& plan, const Route& inputs,
                                         Stream stream) const {
  RETURN_IF_ERROR(Submit(plan, inputs, stream));
  return Wait(stream);
}

LaneStats Lane::stats() const {
  const proto::StepCounts counts = parts_->end->counts();
  return {counts.served, counts.fallbacks, counts.refused, parts_->memory->data.region.device,
          parts_->why_cpu};
}

}  // namespace moeroute
