#include "transport/fork_guard.h"

#include <netinet/in.h>
#include <pthread.h>
#include <sys/socket.h>
#include <unistd.h>

#include <filesystem>
#include <mutex>
#include <set>

namespace moeroute::transport {
namespace {

struct Guard {
  static Guard& Get() {
    static auto* const kGuard = new Guard;
    return *kGuard;
  }

  Guard() {
    pthread_atfork([] { Get().mutex.lock(); }, [] { Get().mutex.unlock(); },
                   [] { Get().InChild(); });
  }

  void InChild() {
    // A grandchild has no such sockets, and their numbers may be other files' by now.
    if (!forked) {
      for (const int fd : sockets) close(fd);
    }
    forked = true;
    mutex.unlock();
  }

  std::mutex mutex;
  std::set<int> sockets;
  bool forked = false;  // Written only while the process has one thread.
};

}  // namespace

absl::Status RefuseIfForked() {
  if (!Guard::Get().forked) return absl::OkStatus();
  return absl::FailedPreconditionError(
      "this process was forked after its parent connected to a server or started one, and gRPC "
      "does not survive "
      "that: connect after the fork, or start the process with spawn");
}

ClosedInChildren::ClosedInChildren(int fd) : fd_(fd) {
  const std::lock_guard lock(Guard::Get().mutex);
  Guard::Get().sockets.insert(fd_);
}

ClosedInChildren::~ClosedInChildren() {
  const std::lock_guard lock(Guard::Get().mutex);
  Guard::Get().sockets.erase(fd_);
}

std::list<ClosedInChildren> ListenersClosedInChildren(std::string_view address) {
  const std::string_view port = address.substr(address.rfind(':') + 1);
  std::list<ClosedInChildren> found;
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd", ignored)) {
    const int fd = std::stoi(entry.path().filename());
    int listens = 0;
    socklen_t flag_size = sizeof(listens);
    sockaddr_in6 bound = {};  // IPv4's has its port in the same place.
    socklen_t size = sizeof(bound);
    if (getsockopt(fd, SOL_SOCKET, SO_ACCEPTCONN, &listens, &flag_size) == 0 && listens != 0 &&
        getsockname(fd, reinterpret_cast<sockaddr*>(&bound), &size) == 0 &&
        (bound.sin6_family == AF_INET || bound.sin6_family == AF_INET6) &&
        std::to_string(ntohs(bound.sin6_port)) == port) {
      found.emplace_back(fd);
    }
  }
  return found;
}

}  // namespace moeroute::transport
