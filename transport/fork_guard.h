// gRPC and CUDA do not survive fork(). So a forked child's remote calls fail at once, it leaves its
// parent's sessions and servers alone, and it does not keep their sockets open after the parent has
// died.
#pragma once

#include <absl/status/status.h>

#include <list>
#include <string_view>

namespace moeroute::transport {

// FailedPrecondition in a process that was forked after the first call of this.
absl::Status RefuseIfForked();

// While it lasts, the descriptor is closed in every forked child. It must go before that does.
class ClosedInChildren {
 public:
  explicit ClosedInChildren(int fd);
  ClosedInChildren(const ClosedInChildren&) = delete;
  ~ClosedInChildren();

 private:
  int fd_;
};

// The same for the socket that listens on the port of "HOST:PORT", which a library has opened.
std::list<ClosedInChildren> ListenersClosedInChildren(std::string_view address);

}  // namespace moeroute::transport
