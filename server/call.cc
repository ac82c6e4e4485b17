#include "server/call.h"

#include <grpc/grpc.h>

namespace moeroute::server {

Call::~Call() {
  events_.Shutdown();
  void* tag = nullptr;
  for (bool ok = false; events_.Next(&tag, &ok);) continue;
}

void Call::Request(grpc::AsyncGenericService& service, grpc::ServerCompletionQueue& arrivals) {
  context_.AsyncNotifyWhenDone(&is_over_);
  service.RequestCall(&context_, &messages_, &events_, &arrivals, this);
}

bool Call::AwaitOperation() {
  void* tag = nullptr;
  bool ok = false;
  while (events_.Next(&tag, &ok) && tag == &is_over_) is_over_ = true;
  return ok;
}

bool Call::Read(grpc::ByteBuffer& bytes) {
  messages_.Read(&bytes, this);
  return AwaitOperation();
}

bool Call::Write(const grpc::ByteBuffer& bytes) {
  messages_.Write(bytes, this);
  return AwaitOperation();
}

void Call::Finish(const grpc::Status& status, const grpc::ByteBuffer& last) {
  if (last.Valid()) {
    messages_.WriteAndFinish(last, {}, status, this);
  } else {
    messages_.Finish(status, this);
  }
  AwaitOperation();
}

void Call::Refuse(const std::string& reason) {
  grpc_call_cancel_with_status(context_.c_call(), GRPC_STATUS_RESOURCE_EXHAUSTED, reason.c_str(),
                               nullptr);
}

absl::Status Call::WhileWanted(absl::FunctionRef<bool()> done) {
  do {
    if (context_.deadline() < std::chrono::system_clock::now())
      return absl::DeadlineExceededError("the deadline passed before the call could run");
    void* tag = nullptr;
    bool ok = false;
    is_over_ = is_over_ || events_.AsyncNext(&tag, &ok, gpr_time_0(GPR_CLOCK_MONOTONIC)) ==
                               grpc::CompletionQueue::GOT_EVENT;
    if (is_over_) return absl::CancelledError("the call was cancelled");
  } while (!done());
  return absl::OkStatus();
}

}  // namespace moeroute::server
