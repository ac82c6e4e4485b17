#pragma once

#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "kernels/engine/operator.h"
#include "transport/tls.h"

namespace moeroute {

namespace server {
struct Parts;
}

// docs/operation.md has more on each.
struct ServerOptions {
  // Each "unix:PATH" or "HOST:PORT"; port 0 picks a free one. Default: the socket that
  // Router::Connect() tries by default.
  std::vector<std::string> listen;
  // Each "cuda:N", a GPU's UUID, "cpu" or "cpu:N". Default: every GPU, else the CPU.
  std::vector<std::string> devices;
  // Serve lanes from a kernel that stays on each GPU while they have traffic. It is quickest, and
  // takes eight multiprocessors. It serves only this process and, under MPS, others.
  bool resident = false;

  // Who may use a Unix socket, beside root and this process's user.
  std::vector<uint32_t> allow_uids;
  // With it, TCP clients need a certificate. Off loopback there must be either it or `insecure`.
  Tls tls;
  bool insecure = false;

  // Where to serve Prometheus metrics, if anywhere: "HOST:PORT", or "PORT" on loopback.
  std::string metrics;
  bool expert_metrics = false;  // Add a series for each expert of each layer.
  // Likewise for gRPC's health service alone, without TLS.
  std::string health;

  // Called once, on a thread of the server, if a device fails for good. It must not stop the
  // server.
  std::function<void(const absl::Status&)> on_failure;

  // After so long a client is asked to connect anew, and so looks for new replicas. Only for a
  // server whose addresses are all TCP.
  absl::Duration max_connection_age = absl::InfiniteDuration();
};

// The routing service, on threads of its own. In a process that uses CUDA it shares the primary
// context, and leaves that process's graph captures alone. Thread-safe.
class Server {
 public:
  static absl::StatusOr<std::unique_ptr<Server>> Start(const ServerOptions& options = {});
  // Finishes the calls in flight, frees every session and removes the sockets.
  ~Server();

  // What it listens on, with ports filled in.
  const std::vector<std::string>& addresses() const;
  // Likewise. Empty unless they were asked for.
  const std::string& metrics_address() const;
  const std::string& health_address() const;

  // Runs a call on this process's own pointers, as an RPC would: inputs must be ready, and outputs
  // are on return.
  template <class Op>
  absl::StatusOr<typename Op::Outputs> Run(Op op) {
    kernels::Operator call = std::move(op);
    if (absl::Status status = RunOperator(call); !status.ok()) return status;
    return std::move(std::get<Op>(call).out);
  }

 private:
  friend struct server::Parts;

  explicit Server(std::unique_ptr<server::Parts> parts);
  absl::Status RunOperator(kernels::Operator& op);

  std::unique_ptr<server::Parts> parts_;
};

}  // namespace moeroute
