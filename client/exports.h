#pragma once

#include <list>
#include <memory>
#include <mutex>

#include "transport/link.h"

namespace moeroute::client {

// An allocation that the server has mapped.
struct Export {
  uint64_t ipc_id = 0;  // 0 for AllocateShared()'s memory, which its address identifies.
  const char* base = nullptr;
  uint64_t size = 0;
  std::shared_ptr<void> owner;  // Keeps the memory from being freed under the server.
  uint64_t buffer_id = 0;
};

// The allocations that a session has shared. Mapping one costs far more than a call, so recent ones
// stay mapped, and alive. Thread-safe.
class Exports {
 public:
  explicit Exports(transport::Link& link) : link_(link) {}

  // The allocation that holds `tensor`, or null if that cannot be shared as it is. It stays mapped
  // at least while the result is held.
  absl::StatusOr<std::shared_ptr<const Export>> Share(const Tensor& tensor);

  // Takes back those that their user has dropped, and the oldest beyond the limits.
  absl::Status Trim();

 private:
  using Entry = std::shared_ptr<const Export>;

  absl::StatusOr<Entry> ShareByIpc(const Tensor& tensor, const std::string& uuid);
  // Moves it to the front. Null if it is not there.
  Entry Touch(uint64_t ipc_id, const char* base);
  absl::StatusOr<Entry> Keep(Export entry, const absl::StatusOr<uint64_t>& buffer_id);

  transport::Link& link_;
  std::timed_mutex mutex_;
  std::list<Entry> entries_;  // Most recently used first.
  bool ipc_refused_ = false;
};

}  // namespace moeroute::client
