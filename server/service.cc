#include "server/service.h"

#include <absl/functional/bind_front.h>

#include "kernels/cuda/runtime.h"
#include "kernels/engine/admission.h"
#include "kernels/engine/tensor_memory.h"
#include "kernels/interruption.h"
#include "memory/cuda_ipc.h"
#include "memory/cuda_vmm.h"
#include "memory/host.h"

namespace moeroute::server {
namespace {

using Clock = std::chrono::steady_clock;

double Seconds(Clock::duration time) { return std::chrono::duration<double>(time).count(); }

absl::Status NeedsSession(std::string_view owner, std::string_view field) {
  return absl::UnauthenticatedError(
      absl::StrFormat("call.session_token must be given to use %s.%s, got none", owner, field));
}

absl::Status ResolveBuffer(Session* session, const kernels::Field& field,
                           const v1::Tensor& message) {
  if (session == nullptr) return NeedsSession(field.name, "buffer_id");
  ASSIGN_OR_RETURN(std::shared_ptr<Buffer> buffer,
                   session->buffers.Find(message.buffer_id(), field.name));
  Tensor& tensor = field.tensor();
  ASSIGN_OR_RETURN(tensor.data,
                   buffer->region.Slice(field.name, message.offset_bytes(), tensor.span_bytes()));
  tensor.device = buffer->region.device;
  tensor.owner = std::move(buffer);
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::shared_ptr<Session>> Service::SessionOf(Context context,
                                                            const std::string& token,
                                                            std::string_view field) {
  if (context.over_tcp()) {
    return absl::PermissionDeniedError(absl::StrCat(
        field, " must come over a Unix socket, got one over TCP, where tensors are inline"));
  }
  ASSIGN_OR_RETURN(const std::shared_ptr<Session> session, sessions_.Find(field, token));
  ASSIGN_OR_RETURN(const Admission::Lease lease,
                   admission_.Take(Resource::kCalls, 0, &session->account));
  const auto both =
      std::make_shared<std::pair<std::shared_ptr<Session>, Admission::Lease>>(session, lease);
  return std::shared_ptr<Session>(both, session.get());
}

absl::Status Service::Run(Context context, kernels::Operator op, const v1::Call& call,
                          const transport::Message& request, transport::Message& response,
                          std::string& device_uuid) {
  const Clock::time_point arrived = Clock::now();
  RETURN_IF_ERROR(Load::CheckModel("call.model", call.model()));
  std::shared_ptr<Session> session;
  std::vector<Admission::Lease> leases;
  if (call.session_token().empty()) {
    ASSIGN_OR_RETURN(leases.emplace_back(), admission_.Take(Resource::kCalls));
  } else {
    ASSIGN_OR_RETURN(session, SessionOf(context, call.session_token(), "call.session_token"));
  }
  std::shared_ptr<kernels::Plan> plan;
  if (call.plan_id() != 0) {
    if (session == nullptr) return NeedsSession("call", "plan_id");
    ASSIGN_OR_RETURN(plan, session->plans.Find(call.plan_id(), "call"));
  }
  RETURN_IF_ERROR(transport::Decode(request, op, absl::bind_front(ResolveBuffer, session.get())));
  ASSIGN_OR_RETURN(const Executor* const executor, executors_.For(op, call.device_uuid()));
  device_uuid = executor->uuid;
  int64_t inline_bytes = 0;
  const auto in_response = [&](std::string_view name,
                               const Tensor& shape) -> absl::StatusOr<Tensor> {
    RETURN_IF_ERROR(transport::CountInline(name, shape, inline_bytes));
    Tensor made;
    const auto allocate = [&] {
      v1::Tensor& message = transport::OutputIn(response, name);
      transport::Describe(shape, message);
      made = transport::InlineData(shape, message);
      return absl::OkStatus();
    };
    ASSIGN_OR_RETURN(
        leases.emplace_back(),
        admission_.Take(Resource::kInlineOutputs, kernels::DenseBytes(shape), nullptr, allocate));
    return made;
  };
  for (const kernels::Field& field : kernels::FieldsOf(op).GivenTensors()) {
    if (field.role != kernels::Role::kOutput || field.tensor().owner != nullptr) continue;
    ASSIGN_OR_RETURN(field.tensor(), in_response(field.name, field.tensor()));
  }

  std::unique_lock turn(*executor->turn, std::defer_lock);
  RETURN_IF_ERROR(context.WhileWanted(
      [&] { return !executor->device.is_cuda() || turn.try_lock_for(kBetweenLooks); }));
  const Clock::time_point started = Clock::now();
  const auto unwanted = [&] { return !context.WhileWanted([] { return true; }).ok(); };
  const kernels::Interruption on_cancel(unwanted);
  const auto set_aside = [&](size_t bytes) { return admission_.Take(Resource::kMemory, bytes); };
  const kernels::Admission of_scratch(set_aside);
  RETURN_IF_ERROR(executor->Run(op, plan.get(), {.allocate = in_response}));
  const Clock::time_point finished = Clock::now();
  metrics_.queue_seconds.Observe(Seconds(started - arrived));
  metrics_.run_seconds.Observe(Seconds(finished - started));
  if (session != nullptr) session->traffic->Add(finished - arrived);
  metrics_.load.Count(call.model(), op, plan.get(), *executor);
  return absl::OkStatus();
}

absl::Status Service::Handle(Context context, const v1::ListDevicesRequest& /*request*/,
                             v1::ListDevicesResponse& response) const {
  // gRPC accepts every TCP connection, so a router can first be turned away at this, its greeting.
  if (context.over_tcp()) RETURN_IF_ERROR(admission_.CheckRoomForClient());
  for (const Executor& executor : executors_.all()) {
    v1::Device& device = *response.add_devices();
    device.set_name(executor.name);
    device.set_uuid(executor.uuid);
    device.set_kind(kernels::KindOf(executor.device));
    if (executor.device.is_cuda()) device.set_context(kernels::ContextName(executor.device));
  }
  return absl::OkStatus();
}

absl::StatusOr<memory::Region> Service::Import(const v1::RegisterBufferRequest& request,
                                               const memory::Descriptor* descriptor) const {
  const uint64_t size = request.size_bytes();
  if (size == 0) return Invalid("size_bytes must be at least 1, got 0");
  if (descriptor == nullptr && !request.has_cuda_ipc_handle()) {
    return Invalid("descriptor_id or cuda_ipc_handle must be given, got neither");
  }
  if (descriptor != nullptr && request.device_uuid().empty()) {
    return memory::ImportHost(*descriptor, size);
  }
  ASSIGN_OR_RETURN(const Executor* const holder,
                   executors_.Named("device_uuid", request.device_uuid()));
  if (!holder->device.is_cuda()) {
    return Invalid("device_uuid must name a GPU, or be empty for a memfd, got %s", holder->uuid);
  }
  return descriptor != nullptr
             ? memory::ImportVmm(*descriptor, size, holder->device, request.on_peer())
             : memory::ImportIpc(request.cuda_ipc_handle(), size, holder->device);
}

absl::Status Service::Handle(Context context, const v1::RegisterBufferRequest& request,
                             v1::RegisterBufferResponse& response) {
  ASSIGN_OR_RETURN(const auto session, SessionOf(context, request.session_token()));
  std::shared_ptr<memory::Descriptor> descriptor;
  if (request.has_descriptor_id()) {
    ASSIGN_OR_RETURN(descriptor, session->descriptors.Remove(request.descriptor_id()));
  }
  const auto map = [&]() -> absl::StatusOr<std::shared_ptr<Buffer>> {
    auto buffer = std::make_shared<Buffer>(session->socket);
    ASSIGN_OR_RETURN(buffer->region, Import(request, descriptor.get()));
    if (!buffer->region.device.is_cuda())
      RETURN_IF_ERROR(admission_.TakePages(descriptor->get(), request.size_bytes()));
    buffer->on_peer = request.on_peer();
    return sessions_.reaper().Adopt(std::move(buffer));
  };
  ASSIGN_OR_RETURN(const uint64_t id, session->buffers.Add(request.size_bytes(), map));
  response.set_buffer_id(id);
  return absl::OkStatus();
}

absl::Status Service::Handle(Context context, const v1::ReleaseBufferRequest& request,
                             v1::ReleaseBufferResponse& /*response*/) {
  ASSIGN_OR_RETURN(const auto session, SessionOf(context, request.session_token()));
  ASSIGN_OR_RETURN(std::shared_ptr<Buffer> buffer, session->buffers.Remove(request.buffer_id()));
  const std::future<void> unmapped = buffer->unmapped.get_future();
  buffer.reset();
  return context.WhileWanted(
      [&] { return unmapped.wait_for(kBetweenLooks) == std::future_status::ready; });
}

absl::Status Service::Handle(Context context, const v1::CreatePlanRequest& request,
                             v1::CreatePlanResponse& response) {
  ASSIGN_OR_RETURN(const auto session, SessionOf(context, request.session_token()));
  ASSIGN_OR_RETURN(
      kernels::Operator op,
      transport::Decode(request.operation(), absl::bind_front(ResolveBuffer, session.get())));
  ASSIGN_OR_RETURN(const Executor* const executor, executors_.For(op, ""));
  const auto create = [&]() -> absl::StatusOr<std::shared_ptr<kernels::Plan>> {
    ASSIGN_OR_RETURN(auto plan, kernels::Plan::Create(op, executor->Borrow().get()));
    return sessions_.reaper().Adopt(std::move(plan));
  };
  ASSIGN_OR_RETURN(const uint64_t id, session->plans.Add(kernels::Plan::ConstantBytes(op), create));
  response.set_plan_id(id);
  return absl::OkStatus();
}

absl::Status Service::Handle(Context context, const v1::UpdatePlanRequest& request,
                             v1::UpdatePlanResponse& /*response*/) {
  ASSIGN_OR_RETURN(const auto session, SessionOf(context, request.session_token()));
  ASSIGN_OR_RETURN(const auto plan, session->plans.Find(request.plan_id()));
  ASSIGN_OR_RETURN(
      kernels::Operator op,
      transport::Decode(request.operation(), absl::bind_front(ResolveBuffer, session.get())));
  ASSIGN_OR_RETURN(const Executor* const executor, executors_.For(op, ""));
  std::vector<std::shared_ptr<CUstream_st>> borrowed;
  kernels::Plan::Streams streams;
  for (const Executor& each : executors_.all())
    streams[each.device.cuda_ordinal] = borrowed.emplace_back(each.Borrow()).get();
  RETURN_IF_ERROR(plan->Update(std::move(op), executor->stream.get(), streams));
  metrics_.load.Rearrange(*plan);
  return absl::OkStatus();
}

absl::Status Service::Handle(Context context, const v1::ReleasePlanRequest& request,
                             v1::ReleasePlanResponse& /*response*/) {
  ASSIGN_OR_RETURN(const auto session, SessionOf(context, request.session_token()));
  return session->plans.Remove(request.plan_id()).status();
}

absl::Status Service::Handle(Context context, const v1::OpenLaneRequest& request,
                             v1::OpenLaneResponse& /*response*/) {
  ASSIGN_OR_RETURN(const auto session, SessionOf(context, request.session_token()));
  return lanes_.Open(*session, request);
}

absl::Status Service::Handle(Context /*context*/, const v1::ReportLoadRequest& request,
                             v1::ReportLoadResponse& /*response*/) {
  ASSIGN_OR_RETURN(const Admission::Lease lease, admission_.Take(Resource::kCalls));
  return metrics_.load.Add(request);
}

absl::Status Service::Handle(Context /*context*/, const v1::GetActivityRequest& /*request*/,
                             v1::GetActivityResponse& response) {
  ASSIGN_OR_RETURN(const Admission::Lease lease, admission_.Take(Resource::kReadings));
  metrics_.load.Read(response);
  for (const Sessions::Record& record : sessions_.Records()) {
    auto& entry = *(record.open ? response.add_sessions() : response.add_ended_sessions());
    entry.set_id(record.id);
    entry.set_pid(record.pid);
    entry.set_calls(record.traffic->calls);
    entry.set_timed_calls(record.traffic->timed_calls);
    entry.set_nanoseconds(record.traffic->nanoseconds);
    entry.set_fallbacks(record.traffic->fallbacks);
  }
  return absl::OkStatus();
}

}  // namespace moeroute::server
