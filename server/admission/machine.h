// What the machine lets this process have. gRPC aborts when it cannot allocate, and a container's
// memory limit kills, so the server refuses work before it gets that far.
#pragma once

#include <absl/status/statusor.h>

#include <cstdint>
#include <filesystem>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

namespace moeroute::server {

inline constexpr uint64_t kStackBytes = 2 << 20;  // Of each of moeroute-server's threads.

// Memory that is kept free for requests while they arrive.
struct RequestRoom {
  static RequestRoom Under(uint64_t memory_limit);

  // With the short requests' turn, and half of one for the calls that wait, and for all that is
  // too small to be checked.
  uint64_t bytes() const { return (turns + 1) * longest + longest / 2; }

  uint64_t longest;
  uint64_t turns;  // So many arrive at once.
  uint64_t calls;  // With those that wait.
};

// Under `ulimit -v`, `ulimit -d` and a container's limit. Thread-safe.
class MemoryRoom {
 public:
  // `memberships` names the process's cgroups, which lie in `cgroups`.
  explicit MemoryRoom(const std::string& cgroups = "/sys/fs/cgroup",
                      const std::string& memberships = "/proc/self/cgroup");

  // The lowest of those limits.
  uint64_t Limit() const;
  // Sets bytes aside for as long as the result is held, while the caller allocates them.
  absl::StatusOr<std::shared_ptr<void>> SetAside(uint64_t bytes);
  // The same, while the caller maps a client's memory, which only `ulimit -v` counts.
  absl::StatusOr<std::shared_ptr<void>> SetAsideAddresses(uint64_t bytes);
  // A container pays for the pages of a sparse memfd that it is the first to touch. In one, this
  // takes them now, if they fit.
  absl::Status Populate(int memfd, uint64_t bytes);

 private:
  struct Cap;
  enum Use : uint8_t { kPrivate = 1, kAddresses = 2, kSharedPages = 4 };

  std::vector<Cap> Caps() const;
  absl::StatusOr<std::shared_ptr<void>> Take(uint64_t bytes, Use use);

  // The files with the limits of its cgroups and of those above them.
  std::vector<std::filesystem::path> limits_;
  std::mutex mutex_;
  uint64_t set_aside_ = 0;
};

// Their stacks count in full under `ulimit`, but hardly in a container, which charges by the page.
int MostThreads();

// For all of a server's TCP addresses together.
int MostConnections();

// Whether a new client leaves descriptors for those that are there.
absl::Status CheckDescriptorRoom(uint64_t open_sessions);

}  // namespace moeroute::server
