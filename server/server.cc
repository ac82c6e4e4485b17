#include "server/server.h"

#include <absl/strings/escaping.h>
#include <absl/strings/match.h>
#include <absl/strings/str_join.h>
#include <grpcpp/ext/health_check_service_server_builder_option.h>
#include <grpcpp/grpcpp.h>
#include <grpcpp/health_check_service_interface.h>
#include <grpcpp/resource_quota.h>

#include "kernels/engine/tensor_memory.h"
#include "kernels/printable.h"
#include "lane/server/logger.h"
#include "server/parts.h"
#include "transport/pem.h"
#include "transport/wire_limits.h"

namespace moeroute {
namespace server {
namespace {

using transport::Address;

constexpr std::chrono::seconds kDrainTime(10);
constexpr int kMostProbes = 32;
constexpr int kProbeIdleMs = 1000;

// Reflection's, which the process has registered for every server.
struct WithoutPlugins : grpc::ServerBuilderOption {
  void UpdateArguments(grpc::ChannelArguments* /*arguments*/) override {}
  void UpdatePlugins(std::vector<std::unique_ptr<grpc::ServerBuilderPlugin>>* plugins) override {
    plugins->clear();
  }
};

// "HOST:PORT", or "PORT" on loopback.
absl::StatusOr<Address> ParseEndpoint(std::string_view field, const std::string& text) {
  auto address = Address::Parse(absl::StrContains(text, ':') ? text : "127.0.0.1:" + text);
  if (address.ok() && !address->is_unix()) return address;
  return Invalid("%s must be PORT or HOST:PORT, got \"%s\"", field, absl::CHexEscape(text));
}

absl::StatusOr<std::shared_ptr<grpc::ServerCredentials>> CredentialsFor(const Tls& files) {
  if (!files.given()) return grpc::InsecureServerCredentials();
  ASSIGN_OR_RETURN(const Tls pem, transport::ReadPem(files));
  grpc::SslServerCredentialsOptions options(
      GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY);
  options.pem_root_certs = pem.ca;
  options.pem_key_cert_pairs = {{pem.key, pem.certificate}};
  return grpc::SslServerCredentials(options);
}

}  // namespace

absl::Status Parts::Listen(const ServerOptions& options) {
  std::vector<Address> parsed;
  for (const std::string& text :
       options.listen.empty() ? std::vector<std::string>(1) : options.listen) {
    ASSIGN_OR_RETURN(const Address address, Address::Parse(text));
    if (!address.is_unix() && !address.is_loopback() && !options.tls.given() && !options.insecure) {
      return Invalid("listen must be on loopback unless TLS or insecure is given, got %s",
                     absl::CHexEscape(text));
    }
    if (address.is_unix() && options.max_connection_age != absl::InfiniteDuration())
      return Invalid("listen must be TCP with max_connection_age, got %s", address.ToString());
    parsed.push_back(address);
  }
  if (options.max_connection_age < absl::Seconds(1)) {
    return Invalid("max_connection_age must be at least 1s, got %s",
                   absl::FormatDuration(options.max_connection_age));
  }
  ASSIGN_OR_RETURN(const auto credentials, CredentialsFor(options.tls));
  const RequestRoom& room = admission.turns().room();
  grpc::ServerBuilder builder;
  builder.SetOption(std::make_unique<WithoutPlugins>());
  builder.SetOption(std::make_unique<grpc::HealthCheckServiceServerBuilderOption>(nullptr));
  workers.RegisterWith(builder);
  builder.SetMaxReceiveMessageSize(static_cast<int>(room.longest));
  // gRPC would widen the window by megabytes, which a call that waits for its turn could fill.
  builder.AddChannelArgument(GRPC_ARG_HTTP2_BDP_PROBE, 0);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_STREAM_LOOKAHEAD_BYTES, transport::kShortRequestBytes);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_FRAME_SIZE, transport::kShortRequestBytes);
  // For what gRPC holds of the calls that have no thread yet.
  builder.SetResourceQuota(grpc::ResourceQuota().Resize(room.bytes() * 3 / 2));
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS,
                             transport::kBetweenPingsMs / 2);
  builder.AddChannelArgument(GRPC_ARG_MAX_CONNECTION_AGE_MS,
                             static_cast<int>(std::min<int64_t>(
                                 absl::ToInt64Milliseconds(options.max_connection_age), INT_MAX)));
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  builder.AddChannelArgument(GRPC_ARG_MAX_ALLOWED_INCOMING_CONNECTIONS, MostConnections());
  // gRPC would hold back its refusal of a long message for 100 ms or more.
  builder.AddChannelArgument("grpc.http.tarpit", 0);
  std::vector<int> bound(parsed.size());
  for (size_t i = 0; i < parsed.size(); ++i) {
    if (!parsed[i].is_unix()) builder.AddListeningPort(parsed[i].Target(), credentials, &bound[i]);
  }
  grpc = builder.BuildAndStart();
  if (grpc == nullptr) {
    return absl::UnavailableError(
        absl::StrCat("cannot listen on ", absl::StrJoin(options.listen, ", "),
                     options.tls.given() ? ", or tls_key is not that of tls_certificate" : ""));
  }
  RETURN_IF_ERROR(workers.Start());
  for (size_t i = 0; i < parsed.size(); ++i) {
    parsed[i].port = absl::StrCat(bound[i]);
    addresses.push_back(parsed[i].ToString());
    if (!parsed[i].is_unix()) {
      ports.splice(ports.end(), transport::ListenersClosedInChildren(addresses.back()));
      continue;
    }
    ASSIGN_OR_RETURN(
        auto listener,
        UnixListener::Start(parsed[i], options.allow_uids, *grpc, sessions,
                            std::bind_front(&Parts::SetHealth, this, &Parts::of_sockets)));
    listeners.push_back(std::move(listener));
  }
  const std::lock_guard lock(health_mutex);
  health_services.push_back(standard.health());
  return absl::OkStatus();
}

absl::Status Parts::ServeHealth(const std::string& text) {
  ASSIGN_OR_RETURN(Address address, ParseEndpoint("health", text));
  int port = 0;
  health = grpc::ServerBuilder()
               .AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0)
               .SetMaxReceiveMessageSize(StandardServices::kLongestRequest)
               .AddChannelArgument(GRPC_ARG_MAX_CONCURRENT_STREAMS, kMostProbes)
               // A probe's connection is brief, and idle ones must not take every descriptor.
               .AddChannelArgument(GRPC_ARG_MAX_ALLOWED_INCOMING_CONNECTIONS, kMostProbes)
               .AddChannelArgument(GRPC_ARG_SERVER_HANDSHAKE_TIMEOUT_MS, kProbeIdleMs)
               .AddChannelArgument(GRPC_ARG_MAX_CONNECTION_IDLE_MS, kProbeIdleMs)
               .AddListeningPort(address.Target(), grpc::InsecureServerCredentials(), &port)
               .BuildAndStart();
  if (health == nullptr)
    return absl::UnavailableError("cannot serve health on " + address.ToString());
  address.port = absl::StrCat(port);
  health_address = address.ToString();
  ports.splice(ports.end(), transport::ListenersClosedInChildren(health_address));
  const std::lock_guard lock(health_mutex);
  health_services.push_back(health->GetHealthCheckService());
  return absl::OkStatus();
}

absl::Status Parts::Start(const ServerOptions& options) {
  RETURN_IF_ERROR(lanes.Start());
  RETURN_IF_ERROR(Listen(options));
  if (!options.health.empty()) RETURN_IF_ERROR(ServeHealth(options.health));
  if (!options.metrics.empty()) {
    ASSIGN_OR_RETURN(Address address, ParseEndpoint("metrics", options.metrics));
    ASSIGN_OR_RETURN(exposer, ServeMetrics(address, options.expert_metrics, metrics, admission));
    metrics_address = address.ToString();
    ports.splice(ports.end(), transport::ListenersClosedInChildren(metrics_address));
  }
  SetHealth(&Parts::of_devices, absl::OkStatus());
  const std::lock_guard lock(health_mutex);
  on_failure = options.on_failure;
  return absl::OkStatus();
}

void Parts::SetHealth(absl::Status Parts::* part, const absl::Status& status) {
  const std::lock_guard lock(health_mutex);
  this->*part = status;
  const bool healthy = of_devices.ok() && of_sockets.ok();
  if (!status.ok()) Logger().error("{}", status.message());
  metrics.healthy.Set(healthy ? 1 : 0);
  for (grpc::HealthCheckServiceInterface* each : health_services) {
    for (const char* name : {"", v1::Routing::service_full_name()})
      each->SetServingStatus(name, healthy);
  }
  // A shortage of memory may pass, and so may a hang.
  if (absl::IsInternal(status) && on_failure) std::exchange(on_failure, nullptr)(status);
}

Parts::~Parts() {
  {
    const std::lock_guard lock(health_mutex);
    for (grpc::HealthCheckServiceInterface* each : std::exchange(health_services, {}))
      each->Shutdown();
    on_failure = nullptr;
  }
  ports.clear();
  for (const auto& listener : listeners) listener->StopAccepting();
  if (grpc != nullptr) grpc->Shutdown(std::chrono::system_clock::now() + kDrainTime);
  if (health != nullptr) health->Shutdown(std::chrono::system_clock::now());
}

}  // namespace server

absl::StatusOr<std::unique_ptr<Server>> Server::Start(const ServerOptions& options) {
  RETURN_IF_ERROR(transport::RefuseIfForked());
  Logger();  // Before any of the server's threads needs it.
  ASSIGN_OR_RETURN(server::Executors executors,
                   server::Executors::Open(options.devices, options.resident));
  RETURN_IF_ERROR(server::ProbeDevices(
      executors, [](const absl::Status& status) { Logger().error("{}", status.message()); }));
  auto parts = std::make_unique<server::Parts>(std::move(executors));
  RETURN_IF_ERROR(Printable(parts->Start(options)));
  return std::unique_ptr<Server>(new Server(std::move(parts)));
}

Server::Server(std::unique_ptr<server::Parts> parts) : parts_(std::move(parts)) {}

Server::~Server() = default;

const std::vector<std::string>& Server::addresses() const { return parts_->addresses; }

const std::string& Server::metrics_address() const { return parts_->metrics_address; }

const std::string& Server::health_address() const { return parts_->health_address; }

absl::Status Server::RunOperator(kernels::Operator& op) {
  ASSIGN_OR_RETURN(const server::Executor* const executor, parts_->executors.For(op, ""));
  const Device home = kernels::DeviceOf(kernels::FieldsOf(op).GivenTensors(), Device::Cpu());
  const auto beside_inputs = [home](std::string_view /*name*/, const Tensor& shape) {
    return kernels::Allocate(shape, home);
  };
  RETURN_IF_ERROR(executor->Run(op, nullptr, {.allocate = beside_inputs}));
  parts_->metrics.load.Count("", op, nullptr, *executor);
  return absl::OkStatus();
}

}  // namespace moeroute
