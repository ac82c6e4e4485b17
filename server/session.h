#pragma once

#include <absl/container/flat_hash_map.h>
#include <absl/functional/function_ref.h>

#include <atomic>
#include <future>
#include <memory>
#include <mutex>
#include <string>

#include "kernels/engine/plan.h"
#include "memory/region.h"
#include "server/reaper.h"
#include "server/tickets.h"

namespace moeroute::server {

class ServedLane;

// A session's objects of one kind, within a limit on their number and their bytes. Thread-safe.
// Ids are unique in the process, so another session's is simply not found.
template <class T>
class Table {
 public:
  // `field` is what requests call an id, and `plural` what they are.
  Table(std::string_view field, std::string_view plural, uint64_t max_count, uint64_t max_bytes)
      : field_(field), plural_(plural), max_count_(max_count), max_bytes_(max_bytes) {}

  // Calls `make` only if there is room.
  absl::StatusOr<uint64_t> Add(uint64_t bytes,
                               absl::FunctionRef<absl::StatusOr<std::shared_ptr<T>>()> make);
  // `owner` goes before the field's name in an error, as in "scores".
  absl::StatusOr<std::shared_ptr<T>> Find(uint64_t id, std::string_view owner = "");
  absl::StatusOr<std::shared_ptr<T>> Remove(uint64_t id);

 private:
  struct Entry {
    std::shared_ptr<T> object;  // Null while it is being made.
    uint64_t bytes;
  };

  std::string_view field_;
  std::string_view plural_;
  uint64_t max_count_;
  uint64_t max_bytes_;
  std::mutex mutex_;
  absl::flat_hash_map<uint64_t, Entry> entries_;
  uint64_t bytes_ = 0;
};

// A client's memory. Members go in reverse order, so both signals follow the unmapping.
struct Buffer {
  std::shared_ptr<memory::Descriptor> session_socket;  // Closes after the session's last buffer.
  std::promise<void> unmapped;                         // Never set: it is ready once it is broken.
  memory::Region region;
  bool on_peer = false;  // region.device only reaches it.
};

// What one connection to the session socket owns. Calls in flight keep what they use alive.
struct Session {
  explicit Session(memory::Descriptor connection);

  const std::string token;
  const std::shared_ptr<memory::Descriptor> socket;
  Table<memory::Descriptor> descriptors;
  Table<Buffer> buffers;
  Table<kernels::Plan> plans;
  Table<ServedLane> lanes;
};

// The live sessions. Thread-safe.
class Sessions {
 public:
  std::shared_ptr<Session> Open(memory::Descriptor connection);
  void Close(const Session& session);
  absl::StatusOr<std::shared_ptr<Session>> Find(std::string_view field, const std::string& token);

  Reaper& reaper() { return reaper_; }
  Tickets& tickets() { return tickets_; }

 private:
  Tickets tickets_;
  Reaper reaper_;
  std::mutex mutex_;
  absl::flat_hash_map<std::string, std::shared_ptr<Session>> by_token_;
};

}  // namespace moeroute::server
