#pragma once

#include <absl/status/statusor.h>

#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "kernels/tensor.h"

namespace moeroute::server {

// The tables in which devices count routes. None is ever freed, since on a GPU that would wait for
// every stream: one that is given back is used again. For one thread at a time.
class CounterPool {
 public:
  struct Table {
    uint64_t* counters() const { return memory.as<uint64_t>(); }

    Tensor memory;
    std::vector<uint64_t> seen;  // Its counters at the last Gained().
  };

  // One of at least that size. Nothing past the pool's limit, or if the device has no room.
  std::optional<Table> Take(int64_t counters, Device device);
  void GiveBack(Table table);
  // What each counter has gained since the last call. Waits for no step.
  std::vector<uint64_t> Gained(Table& table);

 private:
  // Made ahead: to make a stream, or copy to pageable memory, can hold up an embedded server's
  // launches until a waiting step has timed out.
  struct Window {
    std::shared_ptr<CUstream_st> stream;
    std::shared_ptr<void> pinned;
  };

  absl::StatusOr<Table> NewTable(int64_t counters, Device device);
  // Its counters in host memory, until the next call.
  absl::StatusOr<uint64_t*> Fetch(const Tensor& memory);

  int64_t counters_ = 0;
  std::multimap<std::pair<int, int64_t>, Table> free_;  // By GPU and size.
  std::map<int, Window> windows_;                       // By GPU.
};

}  // namespace moeroute::server
