#include "server/standard_services.h"

#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/health_check_service_interface.h>
#include <grpcpp/server_builder.h>

#include "kernels/status.h"
#include "transport/convert.h"

namespace moeroute::server {
namespace {

constexpr std::string_view kReflection = "/grpc.reflection.";

}  // namespace

StandardServices::StandardServices(Admission& admission) : admission_(admission) {
  grpc::EnableDefaultHealthCheckService(true);
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  server_ = grpc::ServerBuilder().RegisterService(&listed_).BuildAndStart();
  channel_ = server_->InProcessChannel({});
}

bool StandardServices::Have(std::string_view method) {
  return method.starts_with("/grpc.health.") || method.starts_with(kReflection);
}

absl::Status StandardServices::Relay(Call& call) {
  ASSIGN_OR_RETURN(const Admission::Lease lease, admission_.Take(Resource::kStandardCalls));
  const std::string& method = call.context().method();
  grpc::CompletionQueue events;
  const auto context = grpc::ClientContext::FromServerContext(call.context());  // Ends with it.
  const auto inner = grpc::GenericStub(channel_).PrepareCall(context.get(), method, &events);
  const auto done = [&] {
    void* tag = nullptr;
    bool ok = false;
    return events.Next(&tag, &ok) && ok;
  };
  const auto pass_request = [&]() -> absl::StatusOr<bool> {
    grpc::ByteBuffer bytes;
    RETURN_IF_ERROR(admission_.TakeTurn(call, /*is_short=*/true, [&] {
      if (!call.Read(bytes) || bytes.Length() <= kLongestRequest) return absl::OkStatus();
      return absl::ResourceExhaustedError(
          absl::StrFormat("a request to health or reflection must have at most %d bytes, got %d",
                          kLongestRequest, std::exchange(bytes, {}).Length()));
    }));
    if (!bytes.Valid()) return false;
    inner->Write(bytes, this);
    return done();
  };
  const auto pass_response = [&] {
    grpc::ByteBuffer bytes;
    inner->Read(&bytes, this);
    return done() && call.Write(bytes);
  };

  inner->StartCall(this);
  done();
  // Reflection answers each of many requests. Health has one, and may answer many times.
  absl::StatusOr<bool> passed = pass_request();
  while (passed.value_or(false) && method.starts_with(kReflection) && pass_response())
    passed = pass_request();
  if (!passed.ok()) context->TryCancel();
  inner->WritesDone(this);
  done();
  while (pass_response()) continue;
  grpc::Status status;
  inner->Finish(&status, this);
  done();
  return passed.ok() ? transport::FromGrpc(status) : passed.status();
}

}  // namespace moeroute::server
