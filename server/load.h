#pragma once

#include <map>
#include <mutex>
#include <thread>

#include "kernels/engine/plan.h"
#include "lane/server/tally.h"
#include "proto/routing.pb.h"
#include "server/executor.h"
#include "server/ledgers.h"
#include "server/recent_load.h"

namespace moeroute::server {

// The routes to each expert of each layer, and the padding of alignments. They are counted on the
// device that holds them, so a graph's replays count too. Thread-safe.
class Load {
 public:
  // How to count a route's load, but for where its outputs are. It counts nothing past a limit on
  // the kinds of layer. Host threads that count at once each have a `counter` of their own. The
  // route's constants are in host memory.
  lane::Tally For(const Route& route, int64_t default_layer, Device device, const void* counter);

  // For as long as the result is held, what a lane's ledger gains counts too. After For().
  std::shared_ptr<void> Follow(const Route& route, int64_t default_layer,
                               const lane::Word<uint64_t>* ledger);

  // Counts a call that has finished, if it is a route or an alignment. `plan` may be null.
  void Count(const kernels::Operator& op, kernels::Plan* plan, const Executor& executor);
  // From now on, that layer's ids are those of this route's placement.
  void Rearrange(const Route& route, int64_t default_layer);
  // Adds up all devices. Waits for no step.
  void Read(v1::GetActivityResponse& activity);

  // To measure what counting costs.
  void Switch(bool on) { on_ = on; }

 private:
  using Key = std::tuple<int64_t, int64_t, int, const void*>;  // Layer, experts, GPU, counter.
  using Kind = std::pair<int64_t, int64_t>;                    // The first two.

  // Made ahead: to make a stream, or copy to pageable memory, can hold up an embedded server's
  // launches until a waiting step has timed out.
  struct Window {
    std::shared_ptr<CUstream_st> stream;
    std::shared_ptr<void> pinned;
  };

  absl::StatusOr<Tensor> NewTable(int64_t experts, Device device);
  uint64_t* CountersFor(const Key& key);
  // Its counters in host memory, until the next call.
  absl::StatusOr<uint64_t*> Fetch(const Tensor& table);
  void Rearrange(const Kind& kind, Arrangement arrangement);
  // Adds up a kind's counters, and advances its recent load. Under `reading_mutex_`.
  std::vector<uint64_t> Total(const Kind& kind);
  std::vector<Kind> Kinds();
  void EndPeriod();
  void EndPeriods(const std::stop_token& stop);

  std::atomic<bool> on_ = true;
  std::mutex counting_mutex_;  // For RPCs on the host.
  std::mutex reading_mutex_;
  std::mutex mutex_;
  std::map<Key, Tensor> tables_;
  std::map<int, Window> windows_;      // By GPU.
  std::map<Kind, RecentLoad> recent_;  // One for each that has a table.
  std::map<Kind, Ledgers> ledgers_;    // For some of those.
  std::jthread periods_{[this](const std::stop_token& stop) { EndPeriods(stop); }};
};

}  // namespace moeroute::server
