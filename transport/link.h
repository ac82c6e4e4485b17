#pragma once

#include <grpcpp/channel.h>

#include <atomic>
#include <mutex>
#include <optional>

#include "memory/descriptor_socket.h"
#include "memory/region.h"
#include "proto/routing.grpc.pb.h"
#include "transport/address.h"
#include "transport/convert.h"
#include "transport/deadline.h"
#include "transport/fork_guard.h"
#include "transport/secret.h"
#include "transport/tls.h"

namespace moeroute::transport {

using Stub = v1::Routing::Stub;
template <class Request, class Response>
using Method = grpc::Status (Stub::*)(grpc::ClientContext*, const Request&, Response*);

// The same status, with the server's address before an error's message.
absl::Status At(const Address& address, const absl::Status& status);

// A gRPC channel to one run of a server and, over a Unix socket, a session with it. Thread-safe.
class Link {
 public:
  // `pem` has the files' contents.
  Link(Address address, absl::Duration timeout, const Tls& pem = {});

  absl::Status Open();

  template <class Request, class Response>
  absl::StatusOr<Response> Call(Method<Request, Response> method, const Request& request) {
    absl::StatusOr<Response> response = CallAsIs(method, request);
    RETURN_IF_ERROR(Noted(response.status()));
    return response;
  }

  // Gives gRPC's own status, and draws no conclusion from it.
  template <class Request, class Response>
  absl::StatusOr<Response> CallAsIs(Method<Request, Response> /*method*/, const Request& request) {
    static const std::string& path = *new std::string(PathOf(*Request::descriptor()));
    Response response;
    RETURN_IF_ERROR(Exchange(path, request, response));
    return response;
  }

  // As Deadline's, with this link's time-out and its address in an error.
  absl::Status Await(absl::FunctionRef<bool(absl::Duration)> done) const;
  absl::StatusOr<std::unique_lock<std::timed_mutex>> Lock(std::timed_mutex& mutex) const;

  // Returns the id that RegisterBuffer takes.
  absl::StatusOr<uint64_t> SendDescriptor(const memory::Descriptor& descriptor);

  // One of the descriptors that a merged lane has for a source.
  absl::StatusOr<memory::Descriptor> Redeem(std::string_view ticket, Offered which);

  // Each returns the server's id. `uuid` is empty for host memory.
  absl::StatusOr<uint64_t> Register(const memory::Descriptor& descriptor, uint64_t size,
                                    const std::string& uuid = "", bool on_peer = false);
  absl::StatusOr<uint64_t> RegisterIpc(const std::string& handle, uint64_t size,
                                       const std::string& uuid);
  // The operators' tensors are in host memory.
  absl::StatusOr<uint64_t> CreatePlan(kernels::Operator prototype);
  absl::Status UpdatePlan(uint64_t plan_id, kernels::Operator changes);

  // Ends the session, and says whether the server has let go of all its memory by `timeout`.
  bool HangUp(absl::Duration timeout);

  // Whether the server's answer to something is unknown. It may still be using shared memory.
  bool failed() const { return failed_; }
  bool Usable() const;
  bool has_session() const { return socket_.valid(); }
  const std::string& token() const { return token_; }
  const auto& devices() const { return devices_.devices(); }
  // Null unless the server has that GPU.
  const v1::Device* OnServer(Device gpu) const;
  // The server's device of the same kind, if it has one: by choice `preferred_uuid`.
  const v1::Device* OfKind(Device device, const std::string& preferred_uuid) const;
  // The GPU's UUID if the server has that GPU, else empty.
  std::string UuidOnServer(Device gpu) const;

 private:
  absl::Status Exchange(const std::string& path, const Message& request, Message& response);
  absl::Status OpenSession();
  absl::StatusOr<memory::Packet> ReceiveAnswer();
  // Sends the session socket a packet, and returns its answer.
  absl::StatusOr<memory::Packet> Ask(std::string_view bytes, int descriptor = -1);
  absl::Status Noted(const absl::Status& status);
  absl::StatusOr<uint64_t> Register(v1::RegisterBufferRequest request, uint64_t size,
                                    const std::string& uuid);

  Address address_;
  absl::Duration timeout_;
  std::shared_ptr<grpc::Channel> channel_;
  v1::ListDevicesResponse devices_;
  std::timed_mutex socket_mutex_;
  memory::Descriptor socket_;
  std::optional<ClosedInChildren> not_inherited_;
  std::string token_;
  std::atomic<bool> failed_ = false;
};

}  // namespace moeroute::transport
