#pragma once

#include <grpcpp/server.h>

#include "server/server.h"
#include "server/service.h"
#include "server/unix_listener.h"
#include "server/wire.h"
#include "server/workers.h"

namespace moeroute::server {

// What a Server is made of. Each part uses only those before it.
struct Parts {
  explicit Parts(Executors opened) : executors(std::move(opened)) {}
  Parts(const Parts&) = delete;
  // Stops taking calls, and finishes those that it has.
  ~Parts();

  // For tests and benchmarks.
  static Parts& Of(Server& server) { return *server.parts_; }

  absl::Status Start(const ServerOptions& options);
  absl::Status Listen(const ServerOptions& options);
  absl::Status ServeHealth(const std::string& text);
  // The server is healthy while both are OK.
  void SetHealth(absl::Status Parts::* part, const absl::Status& status);

  Executors executors;
  Metrics metrics;
  Admission admission;
  Sessions sessions{admission};
  Lanes lanes{executors, sessions, metrics};
  std::mutex health_mutex;
  absl::Status of_devices;
  absl::Status of_sockets;
  std::vector<grpc::HealthCheckServiceInterface*> health_services;
  std::function<void(const absl::Status&)> on_failure;
  Watchdog watchdog{executors,
                    [this](const absl::Status& status) { SetHealth(&Parts::of_devices, status); }};
  Service service{executors, sessions, lanes, metrics};
  StandardServices standard{admission};
  Wire wire{service, standard, admission, metrics, watchdog};
  std::unique_ptr<grpc::Server> grpc;
  Workers workers{admission, [this](Call& call) { wire.Handle(call); }};
  std::unique_ptr<grpc::Server> health;
  std::vector<std::unique_ptr<UnixListener>> listeners;
  std::shared_ptr<void> exposer;
  std::list<transport::ClosedInChildren> ports;

  std::vector<std::string> addresses;
  std::string metrics_address;
  std::string health_address;
};

}  // namespace moeroute::server
