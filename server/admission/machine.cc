#include "server/admission/machine.h"

#include <absl/strings/str_format.h>
#include <absl/strings/str_split.h>
#include <fcntl.h>
#include <sys/eventfd.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include <algorithm>
#include <fstream>

#include "kernels/status.h"
#include "memory/descriptor.h"
#include "transport/wire_limits.h"

namespace moeroute::server {
namespace {

// Less is not worth the look, and the reserve is there for it.
constexpr uint64_t kLeastCheckedBytes = 1 << 20;
constexpr uint64_t kBytesForATurn = 8 * transport::kGiB;
constexpr uint64_t kMostReservedDescriptors = 96;
constexpr uint64_t kMostThreads = 1024;
constexpr uint64_t kUnlimited = uint64_t{1} << 60;

uint64_t SoftLimit(int resource) {
  rlimit limit = {};
  getrlimit(resource, &limit);
  return std::min<uint64_t>(limit.rlim_cur, kUnlimited);
}

// The number after the word `key`, or for no key at the start. 0 if there is none.
uint64_t NumberIn(const std::string& path, std::string_view key = "") {
  std::ifstream file(path);
  for (std::string word; word != key && file >> word;) continue;
  uint64_t number = 0;
  file >> number;
  return number;
}

uint64_t ReservedDescriptors() {
  return std::min(SoftLimit(RLIMIT_NOFILE) / 4, kMostReservedDescriptors);
}

}  // namespace

struct MemoryRoom::Cap {
  uint64_t Used() const {
    uint64_t sum = 0;
    for (const std::string_view key : keys) sum += NumberIn(path, key) * unit;
    return sum;
  }

  uint64_t limit;
  int counts;  // Of Use.
  // Where its use is.
  std::string path;
  std::vector<std::string_view> keys;
  uint64_t unit = 1;
};

MemoryRoom::MemoryRoom(const std::string& cgroups, const std::string& memberships) {
  std::ifstream lines(memberships);
  for (std::string line; std::getline(lines, line);) {
    const std::vector<std::string> parts = absl::StrSplit(line, absl::MaxSplits(':', 2));
    // Cgroups' second version names no controller.
    if (parts.size() != 3 || (!parts[1].empty() && parts[1] != "memory")) continue;
    const std::filesystem::path root = std::filesystem::path(cgroups) / parts[1];
    // A container may see only its own, at the root.
    for (auto group = std::filesystem::path(parts[2]).relative_path();;
         group = group.parent_path()) {
      auto file = root / group / (parts[1].empty() ? "memory.max" : "memory.limit_in_bytes");
      if (std::ifstream(file)) limits_.push_back(std::move(file));
      if (group.empty()) break;
    }
  }
}

std::vector<MemoryRoom::Cap> MemoryRoom::Caps() const {
  std::vector<Cap> caps = {
      {SoftLimit(RLIMIT_AS), kPrivate | kAddresses, "/proc/self/status", {"VmSize:"}, 1024},
      {SoftLimit(RLIMIT_DATA), kPrivate, "/proc/self/status", {"VmData:"}, 1024}};
  for (const std::filesystem::path& file : limits_) {
    using Keys = std::vector<std::string_view>;
    const bool is_second = file.filename() == "memory.max";
    if (const uint64_t limit = NumberIn(file); limit != 0) {
      caps.push_back({limit, kPrivate | kSharedPages, file.parent_path() / "memory.stat",
                      is_second ? Keys{"anon", "shmem"} : Keys{"total_rss", "total_shmem"}});
    }
  }
  std::erase_if(caps, [](const Cap& cap) { return cap.limit >= kUnlimited; });
  return caps;
}

RequestRoom RequestRoom::Under(uint64_t memory_limit) {
  const uint64_t longest = std::min<uint64_t>(transport::kMaxMessageBytes, memory_limit / 8);
  // A call that waits has a thread, and the start of its request.
  const uint64_t calls =
      std::min<uint64_t>(MostThreads(), longest / transport::kShortRequestBytes) / 2;
  return {longest, std::clamp<uint64_t>(memory_limit / kBytesForATurn, 2, 8), calls};
}

uint64_t MemoryRoom::Limit() const {
  uint64_t least = kUnlimited;
  for (const Cap& cap : Caps()) least = std::min(least, cap.limit);
  return least;
}

absl::StatusOr<std::shared_ptr<void>> MemoryRoom::SetAside(uint64_t bytes) {
  return bytes < kLeastCheckedBytes ? nullptr : Take(bytes, kPrivate);
}

absl::StatusOr<std::shared_ptr<void>> MemoryRoom::SetAsideAddresses(uint64_t bytes) {
  // Without that limit they must not count against another.
  return SoftLimit(RLIMIT_AS) == kUnlimited ? nullptr : Take(bytes, kAddresses);
}

absl::Status MemoryRoom::Populate(int memfd, uint64_t bytes) {
  const auto pays = [](const Cap& cap) { return (cap.counts & kSharedPages) != 0; };
  struct stat file = {};
  if (fstat(memfd, &file) != 0) return absl::ErrnoToStatus(errno, "looking at a client's memory");
  const int64_t holes = file.st_size - file.st_blocks * S_BLKSIZE;
  if (holes <= 0 || std::ranges::none_of(Caps(), pays)) return absl::OkStatus();
  ASSIGN_OR_RETURN(const auto room, Take(std::min<uint64_t>(bytes, holes), kSharedPages));
  return absl::ErrnoToStatus(posix_fallocate(memfd, 0, static_cast<off_t>(bytes)),
                             "taking a client's pages");
}

absl::StatusOr<std::shared_ptr<void>> MemoryRoom::Take(uint64_t bytes, Use use) {
  const std::vector<Cap> caps = Caps();
  const std::lock_guard lock(mutex_);
  for (const Cap& cap : caps) {
    if ((cap.counts & use) == 0) continue;
    const uint64_t taken = cap.Used() + set_aside_ + RequestRoom::Under(cap.limit).bytes();
    if (taken + bytes <= cap.limit) continue;
    return absl::ResourceExhaustedError(absl::StrFormat(
        "a call must need at most the %d bytes that the server's memory limit (%d) leaves, got %d",
        cap.limit - std::min(taken, cap.limit), cap.limit, bytes));
  }
  set_aside_ += bytes;
  return std::shared_ptr<void>(this, [this, bytes](void*) {
    const std::lock_guard returning(mutex_);
    set_aside_ -= bytes;
  });
}

int MostThreads() {
  const uint64_t limit = std::min(SoftLimit(RLIMIT_AS), SoftLimit(RLIMIT_DATA));
  return static_cast<int>(std::min<uint64_t>(kMostThreads, limit / 8 / kStackBytes));
}

int MostConnections() {
  // The rest are for its own files, the health and metrics ports, and `moeroute top`.
  const uint64_t most = SoftLimit(RLIMIT_NOFILE) - ReservedDescriptors() * 5 / 4;
  return static_cast<int>(std::min<uint64_t>(most, INT32_MAX));
}

absl::Status CheckDescriptorRoom(uint64_t open_sessions) {
  const uint64_t limit = SoftLimit(RLIMIT_NOFILE);
  const memory::Descriptor next(eventfd(0, EFD_CLOEXEC));
  // Every lower number is in use. Each session brings a connection for its calls, perhaps later.
  const uint64_t taken = next.valid() ? std::max<uint64_t>(next.get(), 2 * open_sessions) : limit;
  if (taken + ReservedDescriptors() < limit) return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrFormat(
      "the server's limit of %d open files (ulimit -n) leaves none for another client", limit));
}

}  // namespace moeroute::server
