#pragma once

#include <absl/container/flat_hash_map.h>
#include <absl/functional/function_ref.h>

#include <atomic>
#include <chrono>
#include <deque>
#include <future>
#include <memory>
#include <mutex>
#include <string>

#include "kernels/engine/plan.h"
#include "memory/reaper.h"
#include "memory/region.h"
#include "server/admission/admission.h"
#include "server/tickets.h"
#include "transport/fork_guard.h"

namespace moeroute::lane {
class ServedLane;
}

namespace moeroute::server {

// A session's objects of one kind, within its limits. Thread-safe.
// Ids are unique in the process, so another session's is simply not found.
template <class T>
class Table {
 public:
  // `field` is what requests call an id.
  Table(std::string_view field, Resource resource, Admission& admission,
        Admission::Account& account)
      : field_(field), resource_(resource), admission_(admission), account_(account) {}

  // Calls `make` only if there is room.
  absl::StatusOr<uint64_t> Add(uint64_t bytes,
                               absl::FunctionRef<absl::StatusOr<std::shared_ptr<T>>()> make);
  // `owner` goes before the field's name in an error, as in "scores".
  absl::StatusOr<std::shared_ptr<T>> Find(uint64_t id, std::string_view owner = "");
  absl::StatusOr<std::shared_ptr<T>> Remove(uint64_t id);

 private:
  struct Entry {
    std::shared_ptr<T> object;
    Admission::Lease lease;
  };

  std::string_view field_;
  Resource resource_;
  Admission& admission_;
  Admission::Account& account_;
  std::mutex mutex_;
  absl::flat_hash_map<uint64_t, Entry> entries_;
};

// A client's memory. Members go in reverse order, so both signals follow the unmapping.
struct Buffer {
  std::shared_ptr<memory::Descriptor> session_socket;  // Closes after the session's last buffer.
  std::promise<void> unmapped;                         // Never set: it is ready once it is broken.
  memory::Region region;
  bool on_peer = false;  // region.device only reaches it.
};

// A session's, as in GetActivityResponse.
struct Traffic {
  void Add(std::chrono::nanoseconds time) {
    ++calls;
    ++timed_calls;
    nanoseconds += time.count();
  }

  std::atomic<uint64_t> calls = 0;
  std::atomic<uint64_t> timed_calls = 0;
  std::atomic<uint64_t> nanoseconds = 0;
  std::atomic<uint64_t> fallbacks = 0;
};

// What one connection to the session socket owns. Calls in flight keep what they use alive.
struct Session {
  Session(memory::Descriptor connection, pid_t client, Admission::Lease place,
          Admission& admission);

  const Admission::Lease lease;
  const uint64_t id;
  const pid_t pid;
  const std::string token;
  const std::shared_ptr<memory::Descriptor> socket;
  const transport::ClosedInChildren not_inherited{socket->get()};
  const std::shared_ptr<Traffic> traffic = std::make_shared<Traffic>();
  Admission::Account account = {};
  Table<memory::Descriptor> descriptors;
  Table<Buffer> buffers;
  Table<kernels::Plan> plans;
  Table<lane::ServedLane> lanes;
};

// The live sessions. Thread-safe.
class Sessions {
 public:
  explicit Sessions(Admission& admission) : admission_(admission) {}

  // Takes the connection, unless there is no room.
  absl::StatusOr<std::shared_ptr<Session>> Open(memory::Descriptor& connection, pid_t client);
  void Close(const Session& session);
  absl::StatusOr<std::shared_ptr<Session>> Find(std::string_view field, const std::string& token);

  struct Record {
    uint64_t id = 0;
    pid_t pid = 0;
    std::shared_ptr<Traffic> traffic = std::make_shared<Traffic>();
    bool open = false;
  };
  // Of the open sessions, and the last few that have ended. One of id 0 adds up the earlier ones.
  std::vector<Record> Records();

  Admission& admission() { return admission_; }
  memory::Reaper& reaper() { return reaper_; }
  Tickets& tickets() { return tickets_; }

 private:
  Admission& admission_;
  Tickets tickets_;
  memory::Reaper reaper_;
  std::mutex mutex_;
  absl::flat_hash_map<std::string, std::shared_ptr<Session>> by_token_;
  std::deque<Record> ended_;
  Record earlier_;
};

}  // namespace moeroute::server
