#pragma once

#include <absl/functional/function_ref.h>
#include <absl/status/status.h>
#include <grpcpp/generic/async_generic_service.h>

#include <chrono>

namespace moeroute::server {

inline constexpr std::chrono::milliseconds kBetweenLooks(5);

// An RPC of any method, whose messages are bytes. gRPC takes in no more of a request than its
// flow-control window until Read() is called. One thread uses it, except for Refuse().
class Call {
 public:
  Call() = default;
  Call(const Call&) = delete;
  ~Call();

  // `arrivals` will give this object as its tag.
  void Request(grpc::AsyncGenericService& service, grpc::ServerCompletionQueue& arrivals);

  const grpc::GenericServerContext& context() const { return context_; }
  bool over_tcp() const { return context_.peer().starts_with("ipv"); }

  // False if there are no more, or the call has been cancelled.
  bool Read(grpc::ByteBuffer& bytes);
  bool Write(const grpc::ByteBuffer& bytes);
  // A call that has arrived must end with this. `last` is sent if it is valid.
  void Finish(const grpc::Status& status, const grpc::ByteBuffer& last = {});
  // Tells the client RESOURCE_EXHAUSTED at once, and ends any Read() or Write().
  void Refuse(const std::string& reason);

  // Waits until done(), which waits a moment itself, unless the client stops waiting first.
  absl::Status WhileWanted(absl::FunctionRef<bool()> done);

 private:
  bool AwaitOperation();

  grpc::CompletionQueue events_;
  grpc::GenericServerContext context_;
  grpc::GenericServerAsyncReaderWriter messages_{&context_};
  bool is_over_ = false;  // Its address is the tag of that event.
};

}  // namespace moeroute::server
