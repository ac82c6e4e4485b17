#pragma once

#include <atomic>
#include <memory>
#include <mutex>

#include "client/connection.h"
#include "client/router.h"

namespace moeroute::client {

// Sends calls to whichever server is at an address now.
class RemoteRouter : public RouterRunner, public std::enable_shared_from_this<RemoteRouter> {
 public:
  RemoteRouter(transport::Address address, ConnectOptions options)
      : address_(std::move(address)), options_(std::move(options)) {}

  absl::Status Run(kernels::Operator& op, const CallOptions& options) override;
  absl::StatusOr<std::shared_ptr<PlanRunner>> MakePlan(kernels::Operator prototype,
                                                       Stream stream) override;
  void Close() override;

  // The current connection, or a new one if that has failed or its server has gone.
  absl::StatusOr<std::shared_ptr<Connection>> Connect();
  // FailedPrecondition after Close(), or in a forked child.
  absl::Status CheckOpen() const;
  // Runs a call that has been checked and has all its outputs.
  absl::Status Call(Connection& connection, kernels::Operator& op, uint64_t plan_id,
                    const std::string& device_uuid, Stream stream) const;

  const transport::Address& address() const { return address_; }
  const ConnectOptions& options() const { return options_; }

 private:
  // Null unless it is usable.
  std::shared_ptr<Connection> Current();

  const transport::Address address_;
  const ConnectOptions options_;
  std::timed_mutex connecting_;
  std::mutex mutex_;  // Never held during a wait.
  std::shared_ptr<Connection> connection_;
  std::atomic<bool> closed_ = false;
};

}  // namespace moeroute::client
