#pragma once

#include <grpcpp/server_builder.h>

#include <functional>
#include <future>
#include <list>
#include <mutex>

#include "server/admission/admission.h"
#include "server/call.h"

namespace moeroute::server {

// Gives each call a thread. One that takes a call first sees to it that another waits for the next,
// or else refuses it.
class Workers {
 public:
  // `handle` finishes the call.
  Workers(Admission& admission, std::function<void(Call&)> handle)
      : admission_(admission), handle_(std::move(handle)) {}
  Workers(const Workers&) = delete;
  // After the server's shutdown.
  ~Workers();

  void RegisterWith(grpc::ServerBuilder& builder);
  // Once that has started.
  absl::Status Start();

 private:
  absl::Status AddThread();
  void Work();

  Admission& admission_;
  const std::function<void(Call&)> handle_;
  grpc::AsyncGenericService service_;
  std::unique_ptr<grpc::ServerCompletionQueue> arrivals_;
  std::mutex mutex_;
  int idle_ = 0;
  std::list<std::future<void>> threads_;
};

}  // namespace moeroute::server
