#include "server/wire.h"

#include <grpcpp/impl/rpc_service_method.h>
#include <grpcpp/support/method_handler.h>
#include <spdlog/spdlog.h>

#include <new>

namespace moeroute::server {

using grpc::ByteBuffer;
using Codec = grpc::SerializationTraits<transport::Message>;

Wire::Wire(server::Service& service, MemoryRoom& memory, Metrics& metrics, Watchdog& watchdog)
    : memory_(memory), metrics_(metrics), watchdog_(watchdog) {
#define MOEROUTE_OFFER(Name) Offer(#Name, service, &server::Service::Name);
  MOEROUTE_OPERATORS(MOEROUTE_OFFER)
  MOEROUTE_OTHER_RPCS(MOEROUTE_OFFER)
}

template <class Request, class Response>
void Wire::Offer(std::string_view name, server::Service& service,
                 absl::Status (server::Service::*method)(server::Service::Context, const Request&,
                                                         Response&)) {
  const auto handle = [name, method, &service](Wire* self, grpc::ServerContext* context,
                                               const ByteBuffer* in, ByteBuffer* out) {
    return self->Answer(name, [&] {
      Response response;
      {
        Request request;
        // The buffer is this call's own, and parsing frees it.
        RETURN_IF_ERROR(self->Parse(*const_cast<ByteBuffer*>(in), request));
        RETURN_IF_ERROR((service.*method)(*context, request, response));
      }
      return self->Serialise(response, *out);
    });
  };
  AddMethod(new grpc::internal::RpcServiceMethod(
      paths_.emplace_back(transport::PathOf(*Request::descriptor())).c_str(),
      grpc::internal::RpcMethod::NORMAL_RPC,
      new grpc::internal::RpcMethodHandler<Wire, ByteBuffer, ByteBuffer>(handle, this)));
}

absl::Status Wire::Parse(ByteBuffer& bytes, transport::Message& request) {
  const size_t size = bytes.Length();
  // Protobuf grows a long string by doubling, and holds the old one while it copies.
  ASSIGN_OR_RETURN(const auto room, memory_.SetAside(3 * size));
  if (Codec::Deserialize(&bytes, &request).ok()) return absl::OkStatus();
  return Invalid("the request must be a %s, got %d bytes that are not", request.GetTypeName(),
                 size);
}

absl::Status Wire::Serialise(const transport::Message& response, ByteBuffer& bytes) {
  ASSIGN_OR_RETURN(const auto room, memory_.SetAside(response.ByteSizeLong()));
  bool owned = false;
  return transport::FromGrpc(Codec::Serialize(response, &bytes, &owned));
}

grpc::Status Wire::Answer(std::string_view name, Handling handle) {
  absl::Status status;
  try {
    status = handle();
  } catch (const std::bad_alloc&) {
    status = absl::ResourceExhaustedError("the server has no memory for this call");
  }
  metrics_.CountCall(name, status.code());
  if (absl::IsInternal(status)) watchdog_.Alert();
  if (!status.ok()) {
    spdlog::log(absl::IsInternal(status) ? spdlog::level::err : spdlog::level::debug,
                "{} failed: {}", name, status.message());
  }
  return transport::ToGrpc(status);
}

}  // namespace moeroute::server
