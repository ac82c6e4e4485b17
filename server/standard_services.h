#pragma once

#include <grpcpp/server.h>

#include "proto/routing.grpc.pb.h"
#include "server/admission/admission.h"

namespace moeroute::server {

// gRPC's own health and reflection services. They would read any number of requests at once, so
// they are in a server with no address, which gets each request after its turn.
class StandardServices {
 public:
  static constexpr int kLongestRequest = 64 << 10;

  explicit StandardServices(Admission& admission);

  static bool Have(std::string_view method);
  // All of the call but its Finish().
  absl::Status Relay(Call& call);

  grpc::HealthCheckServiceInterface* health() { return server_->GetHealthCheckService(); }

 private:
  Admission& admission_;
  v1::Routing::Service listed_;  // For reflection.
  std::unique_ptr<grpc::Server> server_;
  std::shared_ptr<grpc::Channel> channel_;
};

}  // namespace moeroute::server
