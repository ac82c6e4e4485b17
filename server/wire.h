#pragma once

#include <grpcpp/impl/service_type.h>

#include <list>
#include <string>

#include "server/service.h"
#include "server/watchdog.h"

namespace moeroute::server {

// Offers a Service to gRPC, and counts its answers. It parses and serialises the messages itself,
// since gRPC's own handlers abort the process if there is no memory for that.
class Wire final : public grpc::Service {
 public:
  Wire(server::Service& service, MemoryRoom& memory, Metrics& metrics, Watchdog& watchdog);

 private:
  using Handling = absl::FunctionRef<absl::Status()>;

  template <class Request, class Response>
  void Offer(std::string_view name, server::Service& service,
             absl::Status (server::Service::*method)(server::Service::Context, const Request&,
                                                     Response&));
  absl::Status Parse(grpc::ByteBuffer& bytes, transport::Message& request);
  absl::Status Serialise(const transport::Message& response, grpc::ByteBuffer& bytes);
  grpc::Status Answer(std::string_view name, Handling handle);

  MemoryRoom& memory_;
  Metrics& metrics_;
  Watchdog& watchdog_;
  std::list<std::string> paths_;
};

}  // namespace moeroute::server
