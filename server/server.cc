#include "server/server.h"

#include <absl/strings/str_join.h>
#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/grpcpp.h>
#include <grpcpp/health_check_service_interface.h>
#include <spdlog/spdlog.h>

#include <filesystem>

#include "kernels/engine/tensor_memory.h"
#include "proto/address.h"
#include "proto/wire_limits.h"
#include "server/parts.h"

namespace moeroute {
namespace {

constexpr std::chrono::seconds kDrainTime(10);

absl::Status MakeFolderFor(const std::filesystem::path& socket) {
  namespace fs = std::filesystem;
  std::error_code error;
  if (fs::create_directories(socket.parent_path(), error)) {
    fs::permissions(socket.parent_path(), fs::perms::owner_all, error);
  }
  return absl::ErrnoToStatus(error.value(), "cannot make " + socket.parent_path().string());
}

}  // namespace

absl::StatusOr<std::unique_ptr<Server>> Server::Start(const ServerOptions& options) {
  std::vector<proto::Address> addresses;
  for (const std::string& text :
       options.listen.empty() ? std::vector<std::string>(1) : options.listen) {
    ASSIGN_OR_RETURN(addresses.emplace_back(), proto::Address::Parse(text));
  }
  ASSIGN_OR_RETURN(server::Executors executors, server::Executors::Open(options.devices, options.resident));
  auto parts = std::make_unique<server::Parts>(std::move(executors));
  RETURN_IF_ERROR(parts->lanes.Start());

  grpc::EnableDefaultHealthCheckService(true);
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  grpc::ServerBuilder builder;
  builder.RegisterService(&parts->service);
  builder.SetMaxReceiveMessageSize(proto::kMaxMessageBytes);
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  std::vector<int> ports(addresses.size());
  for (size_t i = 0; i < addresses.size(); ++i) {
    // This comes first, and fails if a server is there: gRPC would take that one's socket.
    if (addresses[i].is_unix()) {
      RETURN_IF_ERROR(MakeFolderFor(addresses[i].path));
      ASSIGN_OR_RETURN(auto listener,
                       server::SessionListener::Start(addresses[i].SessionPath(), parts->sessions));
      parts->listeners.push_back(std::move(listener));
    }
    builder.AddListeningPort(addresses[i].Target(), grpc::InsecureServerCredentials(), &ports[i]);
  }
  parts->grpc = builder.BuildAndStart();
  for (size_t i = 0; i < addresses.size(); ++i) {
    if (parts->grpc != nullptr) addresses[i].port = absl::StrCat(ports[i]);
    parts->addresses.push_back(addresses[i].ToString());
  }
  if (parts->grpc == nullptr) {
    return absl::UnavailableError("cannot listen on " + absl::StrJoin(parts->addresses, ", "));
  }
  parts->grpc->GetHealthCheckService()->SetServingStatus(v1::Routing::service_full_name(), true);
  for (const server::Executor& executor : parts->executors.all()) {
    spdlog::debug("device {} is {}", executor.name, executor.uuid);
  }
  return std::unique_ptr<Server>(new Server(std::move(parts)));
}

Server::Server(std::unique_ptr<server::Parts> parts) : parts_(std::move(parts)) {}

Server::~Server() { parts_->grpc->Shutdown(std::chrono::system_clock::now() + kDrainTime); }

const std::vector<std::string>& Server::addresses() const { return parts_->addresses; }

absl::Status Server::RunOperator(kernels::Operator& op) {
  ASSIGN_OR_RETURN(const server::Executor* const executor, parts_->executors.For(op, ""));
  const Device home = kernels::DeviceOf(kernels::FieldsOf(op).GivenTensors(), Device::Cpu());
  const auto beside_inputs = [home](std::string_view /*name*/, const Tensor& shape) {
    return kernels::Allocate(shape, home);
  };
  return executor->Run(op, nullptr, {.allocate = beside_inputs});
}

}  // namespace moeroute
