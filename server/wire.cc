#include "server/wire.h"

#include <absl/strings/escaping.h>

#include <new>

#include "lane/server/logger.h"

namespace moeroute::server {

using grpc::ByteBuffer;
using Codec = grpc::SerializationTraits<transport::Message>;

// Such a call is not counted: its client has gone, or gRPC has refused its request as too long.
constexpr std::string_view kNoRequest = "the call ended without a request";

Wire::Wire(Service& service, StandardServices& standard, Admission& admission, Metrics& metrics,
           Watchdog& watchdog)
    : standard_(standard), admission_(admission), metrics_(metrics), watchdog_(watchdog) {
#define MOEROUTE_OFFER(Name) Offer(#Name, service, &Service::Name);
  MOEROUTE_OPERATORS(MOEROUTE_OFFER)
  MOEROUTE_OTHER_RPCS(MOEROUTE_OFFER)
}

template <class Request, class Response>
void Wire::Offer(std::string_view name, Service& service,
                 absl::Status (Service::*method)(Call&, const Request&, Response&)) {
  const auto run = [this, method, &service](Call& call, ByteBuffer& bytes) {
    Response response;
    {
      Request request;
      const bool is_short = call.context().client_metadata().contains(transport::kShortRequestKey);
      RETURN_IF_ERROR(admission_.TakeTurn(call, is_short, [&] { return Read(call, request); }));
      RETURN_IF_ERROR((service.*method)(call, request, response));
    }
    return Serialize(response, bytes);
  };
  methods_[transport::PathOf(*Request::descriptor())] = {name, run};
}

absl::Status Wire::Read(Call& call, transport::Message& request) {
  ByteBuffer bytes;
  if (!call.Read(bytes)) return absl::CancelledError(kNoRequest);
  const size_t size = bytes.Length();
  // Protobuf grows a long string by doubling. So it may take three times the size while it copies,
  // for which the turn has some room, and twice afterwards, when the bytes have gone.
  const uint64_t needed = 3 * size - std::min(2 * size, admission_.turns().room().longest);
  ASSIGN_OR_RETURN(const auto room, admission_.Take(Resource::kMemory, needed));
  if (Codec::Deserialize(&bytes, &request).ok()) return absl::OkStatus();
  return Invalid("the request must be a %s, got %d bytes that are not", request.GetTypeName(),
                 size);
}

absl::Status Wire::Serialize(const transport::Message& response, ByteBuffer& bytes) {
  ASSIGN_OR_RETURN(const auto room, admission_.Take(Resource::kMemory, response.ByteSizeLong()));
  bool owned = false;
  return transport::FromGrpc(Codec::Serialize(response, &bytes, &owned));
}

absl::Status Wire::Answer(const Method& method, Call& call, ByteBuffer& response) {
  absl::Status status;
  try {
    status = method.run(call, response);
  } catch (const std::bad_alloc&) {
    status = absl::ResourceExhaustedError("the server has no memory for this call");
  }
  if (status.message() != kNoRequest) metrics_.CountCall(method.name, status.code());
  if (absl::IsInternal(status)) watchdog_.Alert();
  if (!status.ok()) {
    response.Clear();
    Logger().log(absl::IsInternal(status) ? spdlog::level::err : spdlog::level::debug,
                 "{} failed: {}", method.name, status.message());
  }
  return status;
}

void Wire::Handle(Call& call) {
  const std::string& path = call.context().method();
  ByteBuffer response;
  absl::Status status;
  if (const auto method = methods_.find(path); method != methods_.end()) {
    status = Answer(method->second, call, response);
  } else if (StandardServices::Have(path)) {
    status = standard_.Relay(call);
  } else {
    status = absl::UnimplementedError(
        absl::StrFormat("the method must be one of the server's, got \"%s\"",
                        absl::CHexEscape(path.substr(0, 100))));
  }
  call.Finish(transport::ToGrpc(status), response);
}

}  // namespace moeroute::server
