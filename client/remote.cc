#include "client/remote.h"

#include "client/transfer.h"
#include "kernels/printable.h"
#include "transport/fork_guard.h"

namespace moeroute {
namespace client {
namespace {

template <class Request, class Response>
absl::Status Exchange(transport::Method<Request, Response> method, Connection& connection,
                      v1::Call call, kernels::Operator& op, Stream stream) {
  Request request;
  *request.mutable_call() = std::move(call);
  Transfer transfer(connection, stream);
  RETURN_IF_ERROR(transfer.Send(op, request));
  ASSIGN_OR_RETURN(Response response, connection.link().Call(method, request));
  return transfer.Collect(response);
}

#define MOEROUTE_METHOD(Op) \
  auto MethodFor(const Op& /*op*/) { return &transport::Stub::Op; }
MOEROUTE_OPERATORS(MOEROUTE_METHOD)

}  // namespace

absl::Status RemoteRouter::CheckOpen() const {
  RETURN_IF_ERROR(transport::RefuseIfForked());
  return closed_ ? absl::FailedPreconditionError("the router has been closed") : absl::OkStatus();
}

std::shared_ptr<Connection> RemoteRouter::Current() {
  std::shared_ptr<Connection> ended;  // It goes after the lock does.
  const std::lock_guard lock(mutex_);
  if (connection_ != nullptr && !connection_->link().Usable()) ended.swap(connection_);
  return connection_;
}

absl::StatusOr<std::shared_ptr<Connection>> RemoteRouter::Connect() {
  RETURN_IF_ERROR(CheckOpen());
  if (std::shared_ptr<Connection> current = Current()) return current;
  const auto connecting = transport::Deadline::Lock(connecting_, options_.timeout);
  RETURN_IF_ERROR(transport::At(address_, connecting.status()));
  if (std::shared_ptr<Connection> current = Current()) return current;
  ASSIGN_OR_RETURN(const std::shared_ptr<Connection> opened,
                   Connection::Open(address_, options_.timeout, options_.tls));
  const std::lock_guard lock(mutex_);
  RETURN_IF_ERROR(CheckOpen());
  return connection_ = opened;
}

void RemoteRouter::Close() {
  if (!transport::RefuseIfForked().ok()) return;
  std::shared_ptr<Connection> ended;
  const std::lock_guard lock(mutex_);
  closed_ = true;
  ended.swap(connection_);
}

absl::Status RemoteRouter::Call(Connection& connection, kernels::Operator& op, uint64_t plan_id,
                                const std::string& device_uuid, Stream stream) const {
  v1::Call call;
  call.set_session_token(connection.link().token());
  call.set_device_uuid(device_uuid);
  call.set_plan_id(plan_id);
  call.set_model(options_.model);
  return std::visit(
      [&](const auto& which) {
        return Exchange(MethodFor(which), connection, std::move(call), op, stream);
      },
      op);
}

absl::Status RemoteRouter::Run(kernels::Operator& op, const CallOptions& options) {
  const transport::Deadline deadline;
  ASSIGN_OR_RETURN(const std::shared_ptr<Connection> connection, Connect());
  RETURN_IF_ERROR(kernels::PrepareCall(op, options).status());
  return Call(*connection, op, 0, options_.device_uuid, options.stream);
}

}  // namespace client

absl::StatusOr<Router> Router::Connect(std::string_view address, const ConnectOptions& options) {
  if (options.timeout <= absl::ZeroDuration()) {
    return Invalid("timeout must be positive, got %s", absl::FormatDuration(options.timeout));
  }
  ASSIGN_OR_RETURN(transport::Address parsed, transport::Address::Parse(address));
  if (parsed.is_unix() && options.tls.given())
    return Invalid("tls must not be given for a Unix socket, got it for %s",
                   Printable(parsed.ToString()));
  auto remote = std::make_shared<client::RemoteRouter>(std::move(parsed), options);
  RETURN_IF_ERROR(Printable(remote->Connect().status()));
  return Router(std::move(remote));
}

}  // namespace moeroute
