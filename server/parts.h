#pragma once

#include <grpcpp/server.h>

#include "server/server.h"
#include "server/service.h"
#include "server/session_listener.h"

namespace moeroute::server {

// What a Server is made of. Each part uses only those before it.
struct Parts {
  explicit Parts(Executors opened) : executors(std::move(opened)) {}

  // For tests that inject faults.
  static Parts& Of(Server& server) { return *server.parts_; }

  Executors executors;
  Sessions sessions;
  Lanes lanes{executors, sessions};
  Service service{executors, sessions, lanes};
  std::vector<std::unique_ptr<SessionListener>> listeners;
  std::unique_ptr<grpc::Server> grpc;
  std::vector<std::string> addresses;
};

}  // namespace moeroute::server
