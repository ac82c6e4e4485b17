#pragma once

#include <absl/container/flat_hash_map.h>

#include <functional>
#include <string>

#include "server/service.h"
#include "server/standard_services.h"
#include "server/watchdog.h"

namespace moeroute::server {

// Takes a call from its bytes to the method of its name, and counts the answers. It parses and
// serialises the messages itself, since gRPC's handlers abort if there is no memory for that.
class Wire {
 public:
  Wire(Service& service, StandardServices& standard, Admission& admission, Metrics& metrics,
       Watchdog& watchdog);

  void Handle(Call& call);

 private:
  struct Method {
    std::string_view name;
    std::function<absl::Status(Call&, grpc::ByteBuffer& response)> run;
  };

  template <class Request, class Response>
  void Offer(std::string_view name, Service& service,
             absl::Status (Service::*method)(Call&, const Request&, Response&));
  absl::Status Read(Call& call, transport::Message& request);
  absl::Status Serialize(const transport::Message& response, grpc::ByteBuffer& bytes);
  absl::Status Answer(const Method& method, Call& call, grpc::ByteBuffer& response);

  StandardServices& standard_;
  Admission& admission_;
  Metrics& metrics_;
  Watchdog& watchdog_;
  absl::flat_hash_map<std::string, Method> methods_;  // By path.
};

}  // namespace moeroute::server
