#include "transport/link.h"

#include <absl/strings/match.h>
#include <absl/strings/numbers.h>
#include <grpcpp/create_channel.h>
#include <grpcpp/generic/generic_stub.h>
#include <sys/socket.h>

#include <algorithm>

#include "kernels/cuda/runtime.h"
#include "kernels/engine/tensor_memory.h"
#include "kernels/printable.h"
#include "transport/secret.h"
#include "transport/wire_limits.h"

namespace moeroute::transport {

namespace {

// Over TCP a call changes nothing, so one that a replica drops as it stops can go to another.
constexpr const char* kRetries = R"({"methodConfig": [{"name": [{}], "retryPolicy": {
    "maxAttempts": 5, "initialBackoff": "0.02s", "maxBackoff": "0.2s", "backoffMultiplier": 2,
    "retryableStatusCodes": ["UNAVAILABLE", "CANCELLED"]}}]})";

absl::Status EncodeInline(kernels::Operator& op, v1::Operation& operation) {
  int64_t bytes = 0;
  return Encode(op, operation, [&](const kernels::Field& field, v1::Tensor& message) {
    RETURN_IF_ERROR(CountInline(field.name, field.tensor(), bytes));
    return kernels::Copy(field.tensor(), InlineData(field.tensor(), message), nullptr);
  });
}

}  // namespace

absl::Status At(const Address& address, const absl::Status& status) {
  if (status.ok()) return status;
  return Printable(Prefixed(absl::StrCat("server at ", address.ToString(), ": "), status));
}

Link::Link(Address address, absl::Duration timeout, const Tls& pem)
    : address_(std::move(address)), timeout_(timeout) {
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(kMaxMessageBytes);
  // A shared subchannel would pass on its back-off from the server's last run.
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, address_.is_unix() ? 0 : 1);
  arguments.SetInt(GRPC_ARG_PER_RPC_RETRY_BUFFER_SIZE, 2 * kMaxMessageBytes);
  arguments.SetServiceConfigJSON(kRetries);
  const auto credentials = pem.given() ? grpc::SslCredentials({pem.ca, pem.key, pem.certificate})
                                       : grpc::InsecureChannelCredentials();
  if (address_.host.starts_with("dns:")) {
    arguments.SetLoadBalancingPolicyName("round_robin");
    arguments.SetInt(GRPC_ARG_DNS_MIN_TIME_BETWEEN_RESOLUTIONS_MS, 1000);
    arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, kBetweenPingsMs);
    arguments.SetInt(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, kBetweenPingsMs);
    arguments.SetInt("grpc.http2.ping_timeout_ms", kBetweenPingsMs);
  }
  channel_ = grpc::CreateCustomChannel(address_.Target(), credentials, arguments);
}

absl::Status Link::Exchange(const std::string& path, const Message& request, Message& response) {
  grpc::ClientContext context;
  context.set_deadline(absl::ToChronoTime(absl::Now() + Deadline::Left(timeout_)));
  if (request.ByteSizeLong() <= kShortRequestBytes) context.AddMetadata(kShortRequestKey, "1");
  grpc::CompletionQueue queue;
  const auto call = grpc::TemplatedGenericStub<Message, Message>(channel_).PrepareUnaryCall(
      &context, path, request, &queue);
  grpc::Status status;
  call->StartCall();
  call->Finish(&response, &status, nullptr);
  void* tag = nullptr;
  bool ok = false;
  // gRPC keeps the deadline.
  const absl::Status waited = Deadline::Await(absl::InfiniteDuration(), [&](absl::Duration slice) {
    return queue.AsyncNext(&tag, &ok, absl::ToChronoTime(absl::Now() + slice)) ==
           grpc::CompletionQueue::GOT_EVENT;
  });
  if (!waited.ok()) {
    context.TryCancel();
    queue.Next(&tag, &ok);
  }
  return FromGrpc(status);
}

absl::Status Link::Await(absl::FunctionRef<bool(absl::Duration)> done) const {
  return At(address_, Deadline::Await(timeout_, done));
}

absl::StatusOr<std::unique_lock<std::timed_mutex>> Link::Lock(std::timed_mutex& mutex) const {
  auto lock = Deadline::Lock(mutex, timeout_);
  RETURN_IF_ERROR(At(address_, lock.status()));
  return lock;
}

absl::StatusOr<memory::Packet> Link::ReceiveAnswer() {
  absl::StatusOr<memory::Packet> answer;
  RETURN_IF_ERROR(Deadline::Await(timeout_, [&](absl::Duration slice) {
    answer = memory::Receive(socket_, slice);
    return !absl::IsDeadlineExceeded(answer.status());
  }));
  return answer;
}

absl::Status Link::Open() {
  const Deadline deadline;
  // The session comes first, since only its socket can say why a client is refused.
  if (address_.is_unix()) RETURN_IF_ERROR(Noted(OpenSession()));
  ASSIGN_OR_RETURN(devices_, Call(&Stub::ListDevices, v1::ListDevicesRequest()));
  return absl::OkStatus();
}

absl::Status Link::OpenSession() {
  ASSIGN_OR_RETURN(socket_, memory::Connect(address_.SessionPath()));
  not_inherited_.emplace(socket_.get());
  ASSIGN_OR_RETURN(memory::Packet greeting, ReceiveAnswer());
  ASSIGN_OR_RETURN(token_, TokenIn(std::move(greeting.bytes)));
  return absl::OkStatus();
}

absl::Status Link::Noted(const absl::Status& status) {
  using enum absl::StatusCode;
  // Short of memory, gRPC resets the stream of any call, though its handler may write on.
  const bool cut_off = has_session() && absl::IsResourceExhausted(status) &&
                       absl::StrContains(status.message(), "RST_STREAM");
  const absl::StatusCode code = cut_off ? kCancelled : status.code();
  // The server itself gives these, once it has finished with the call.
  if (code == kOk || code == kInvalidArgument || code == kOutOfRange || code == kNotFound ||
      code == kResourceExhausted) {
    return Printable(status);
  }
  failed_ = true;
  const bool gone = code == kUnauthenticated || code == kCancelled;
  return At(address_, {gone ? kUnavailable : code, status.message()});
}

absl::StatusOr<memory::Packet> Link::Ask(std::string_view bytes, int descriptor) {
  ASSIGN_OR_RETURN(const auto lock, Lock(socket_mutex_));
  if (failed_) return Noted(absl::UnavailableError("another call on this connection failed"));
  RETURN_IF_ERROR(Noted(memory::Send(socket_, bytes, descriptor)));
  absl::StatusOr<memory::Packet> answer = ReceiveAnswer();
  RETURN_IF_ERROR(Noted(answer.status()));
  return answer;
}

absl::StatusOr<uint64_t> Link::SendDescriptor(const memory::Descriptor& descriptor) {
  ASSIGN_OR_RETURN(const memory::Packet answer, Ask("d", descriptor.get()));
  uint64_t id = 0;
  if (absl::SimpleAtoi(answer.bytes, &id) && id != 0) return id;
  return absl::ResourceExhaustedError("the server has no room for another descriptor");
}

absl::StatusOr<memory::Descriptor> Link::Redeem(std::string_view ticket, Offered which) {
  ASSIGN_OR_RETURN(memory::Packet answer, Ask(ClaimFor(ticket, which)));
  if (answer.descriptor.valid()) return std::move(answer.descriptor);
  if (answer.bytes == "1")
    return absl::ResourceExhaustedError("this process has no room for another descriptor");
  return Invalid("ticket must be of a lane that is open on the server, got one that is not");
}

absl::StatusOr<uint64_t> Link::Register(v1::RegisterBufferRequest request, uint64_t size,
                                        const std::string& uuid) {
  request.set_session_token(token_);
  request.set_size_bytes(size);
  request.set_device_uuid(uuid);
  ASSIGN_OR_RETURN(const auto response, Call(&Stub::RegisterBuffer, request));
  return response.buffer_id();
}

absl::StatusOr<uint64_t> Link::Register(const memory::Descriptor& descriptor, uint64_t size,
                                        const std::string& uuid, bool on_peer) {
  ASSIGN_OR_RETURN(const uint64_t descriptor_id, SendDescriptor(descriptor));
  v1::RegisterBufferRequest request;
  request.set_descriptor_id(descriptor_id);
  request.set_on_peer(on_peer);
  absl::StatusOr<uint64_t> buffer_id = Register(std::move(request), size, uuid);
  // A busy server refuses before it reads the request.
  if (absl::IsResourceExhausted(buffer_id.status()))
    Ask(absl::StrCat(kWithdraw, descriptor_id)).IgnoreError();
  return buffer_id;
}

absl::StatusOr<uint64_t> Link::RegisterIpc(const std::string& handle, uint64_t size,
                                           const std::string& uuid) {
  v1::RegisterBufferRequest request;
  request.set_cuda_ipc_handle(handle);
  return Register(std::move(request), size, uuid);
}

absl::StatusOr<uint64_t> Link::CreatePlan(kernels::Operator prototype) {
  v1::CreatePlanRequest request;
  request.set_session_token(token_);
  RETURN_IF_ERROR(EncodeInline(prototype, *request.mutable_operation()));
  ASSIGN_OR_RETURN(const auto response, Call(&Stub::CreatePlan, request));
  return response.plan_id();
}

absl::Status Link::UpdatePlan(uint64_t plan_id, kernels::Operator changes) {
  v1::UpdatePlanRequest request;
  request.set_session_token(token_);
  request.set_plan_id(plan_id);
  RETURN_IF_ERROR(EncodeInline(changes, *request.mutable_operation()));
  return Call(&Stub::UpdatePlan, request).status();
}

bool Link::HangUp(absl::Duration timeout) {
  if (!has_session()) return true;
  shutdown(socket_.get(), SHUT_WR);
  return memory::AwaitHangUp(socket_, timeout);
}

bool Link::Usable() const {
  return !failed_ && !(has_session() && memory::AwaitHangUp(socket_, absl::ZeroDuration()));
}

const v1::Device* Link::OnServer(Device gpu) const {
  const auto found =
      std::ranges::find(devices_.devices(), kernels::GpuUuid(gpu).value_or(""), &v1::Device::uuid);
  return found != devices_.devices().end() ? &*found : nullptr;
}

const v1::Device* Link::OfKind(Device device, const std::string& preferred_uuid) const {
  const std::string kind = kernels::KindOf(device);
  const v1::Device* found = nullptr;
  for (const v1::Device& each : devices()) {
    if (each.kind() == kind && (found == nullptr || each.uuid() == preferred_uuid)) found = &each;
  }
  return found;
}

std::string Link::UuidOnServer(Device gpu) const {
  const v1::Device* device = OnServer(gpu);
  return device != nullptr ? device->uuid() : "";
}

}  // namespace moeroute::transport
