#pragma once

#include <absl/status/statusor.h>

#include <memory>
#include <string>
#include <vector>

#include "kernels/engine/operator.h"

namespace moeroute {

namespace server {
struct Parts;
}

struct ServerOptions {
  // Each "unix:PATH" or "HOST:PORT"; port 0 picks a free one. Default: the socket that
  // Router::Connect() tries by default. TCP has no authentication.
  std::vector<std::string> listen;
  // Each "cuda:N", a GPU's UUID, "cpu" or "cpu:N". Default: every GPU, else the CPU.
  std::vector<std::string> devices;
  // Serve lanes from a kernel that stays on each GPU while they have traffic. It is quickest, and
  // takes eight multiprocessors. It serves only this process and, under MPS, others.
  bool resident = false;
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
