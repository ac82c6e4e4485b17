// The C++ client. docs/cpp.md has an example.
#pragma once

#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

#include "kernels/engine/operator.h"
#include "transport/tls.h"

namespace moeroute {

class Lane;
class LaneSource;

namespace kernels {
class Plan;
}

namespace client {

// What a Router or a Plan sends its calls to. Not public.
class Runner {
 public:
  virtual ~Runner() = default;
  virtual absl::Status Run(kernels::Operator& op, const CallOptions& options) = 0;

  template <class Op>
  absl::StatusOr<typename Op::Outputs> Outputs(Op op, const CallOptions& options) {
    kernels::Operator call = std::move(op);
    if (absl::Status status = Run(call, options); !status.ok()) return status;
    return std::move(std::get<Op>(call).out);
  }
};

class PlanRunner : public Runner {
 public:
  // After DeadlineExceeded, this process's copy has been updated all the same.
  virtual absl::Status Update(kernels::Operator changes, Stream stream) = 0;
  // This process's copy.
  virtual std::shared_ptr<kernels::Plan> plan() const = 0;

  // Calls `watcher` after each update, for as long as it lives.
  using Watcher = std::function<absl::Status(const kernels::Plan&)>;
  void Watch(std::weak_ptr<Watcher> watcher);
  absl::Status UpdateAndTell(kernels::Operator changes, Stream stream);

 private:
  std::mutex watchers_mutex_;
  std::vector<std::weak_ptr<Watcher>> watchers_;
};

class RouterRunner : public Runner {
 public:
  virtual absl::StatusOr<std::shared_ptr<PlanRunner>> MakePlan(kernels::Operator prototype,
                                                               Stream stream) = 0;
  virtual void Close() {}
};

}  // namespace client

// An operator whose parameters and constants (bias, maps, tables) were checked once and copied.
// Copies share one plan. A CUDA graph that captures it keeps it alive. Thread-safe.
template <class Op>
class Plan {
 public:
  // `op` brings inputs with the plan's dtypes and columns and any row count, and perhaps outputs.
  // It has no constants, and its parameters are either all at their defaults or the plan's.
  absl::StatusOr<typename Op::Outputs> Run(Op op, const CallOptions& options = {}) const {
    return runner_->Outputs(std::move(op), options);
  }

  // Replaces the constants that `changes` has by others of the same dtype and shape, or a placement
  // by any. Calls queued on `stream` before this see the old values; later calls and graph replays
  // see the new. DeadlineExceeded says that a server has not answered: the update holds, and the
  // server gets it before it routes by this plan again.
  absl::Status Update(Op changes, Stream stream = nullptr) const {
    return runner_->UpdateAndTell(std::move(changes), stream);
  }

 private:
  friend class Lane;
  friend class Router;
  explicit Plan(std::shared_ptr<client::PlanRunner> runner) : runner_(std::move(runner)) {}

  std::shared_ptr<client::PlanRunner> runner_;
};

struct ConnectOptions {
  // How long one call may wait for the server, in all. It may be infinite.
  absl::Duration timeout = absl::Seconds(30);
  // The server's device for calls that have no tensor on one of its GPUs (default: its first),
  // and for lanes (default: see docs/lanes.md).
  std::string device_uuid;
  Tls tls;            // For a server on TCP that has its own.
  std::string model;  // The name under which the server counts this router's load.
};

// Runs operators, here or in a server. Copies share one connection. Thread-safe.
class Router {
 public:
  // Runs the kernels in this process, on the device that holds the tensors.
  static Router Local();

  // `address` is "unix:PATH" or "HOST:PORT"; by default, where a server listens by default.
  // "dns:///HOST:PORT" spreads calls over all the servers that have that name.
  // Unavailable if no server answers. If the server restarts, later calls and plans go on.
  static absl::StatusOr<Router> Connect(std::string_view address = "",
                                        const ConnectOptions& options = {});

  // Runs any operator, and returns `op.out` with the outputs that it lacked. InvalidArgument means
  // that nothing was written.
  //
  // A local call on a GPU is only queued, and can be captured into a graph. A remote call waits for
  // the stream and then for the server. After it times out, the server may still write the outputs.
  template <class Op>
  absl::StatusOr<typename Op::Outputs> Run(Op op, const CallOptions& options = {}) const {
    return runner_->Outputs(std::move(op), options);
  }

  // `prototype` is a valid call; its inputs may have no rows. Constants on a GPU are read in the
  // order of `stream`.
  template <class Op>
  absl::StatusOr<Plan<Op>> MakePlan(Op prototype, Stream stream = nullptr) const {
    auto runner = runner_->MakePlan(std::move(prototype), stream);
    if (!runner.ok()) return runner.status();
    return Plan<Op>(*std::move(runner));
  }

  // Ends the connection, and lets go of the tensors that were shared over it. Later remote calls
  // fail. The last copy of a router and its plans does this by itself.
  void Close() const { runner_->Close(); }

 private:
  friend class Lane;
  friend class LaneSource;
  explicit Router(std::shared_ptr<client::RouterRunner> runner) : runner_(std::move(runner)) {}

  std::shared_ptr<client::RouterRunner> runner_;
};

}  // namespace moeroute
