#pragma once

#include <chrono>
#include <map>
#include <mutex>
#include <thread>

#include "kernels/engine/plan.h"
#include "lane/protocol/word.h"
#include "lane/server/tally.h"
#include "proto/routing.pb.h"
#include "server/counters.h"
#include "server/executor.h"
#include "server/layer_load.h"

namespace moeroute::server {

// The routes to each logical expert of each model's layers, and the padding of alignments. They are
// counted by id on the device that holds them, so a graph's replays count too, and each client's
// ids are read by its own placement. Past its limits it counts no new layer. Thread-safe.
class Load {
 public:
  // Counts for as long as it is held.
  class Counter;

  static absl::Status CheckModel(std::string_view field, const std::string& model);

  // For one plan of a lane, whose `place` is the layer of a route that names none. May be null.
  std::shared_ptr<Counter> ForLane(const std::string& model, kernels::Plan& plan, int64_t place,
                                   Device device);
  // How to count, but for where the outputs are. One host thread at a time may use it.
  static lane::Tally TallyOf(const std::shared_ptr<Counter>& counter);
  // What a lane's ledger gains counts too. It must outlast the counter.
  void Follow(Counter& counter, const lane::Word<uint64_t>* ledger);
  // From now on, lanes' ids are those of this plan's placement.
  void Rearrange(kernels::Plan& plan);

  // Counts a call that has finished, if it is a route or an alignment. `plan` may be null.
  void Count(const std::string& model, const kernels::Operator& op, kernels::Plan* plan,
             const Executor& executor);
  absl::Status Add(const v1::ReportLoadRequest& report);

  // Waits for no step.
  void Read(v1::GetActivityResponse& activity);
  // A thread of its own calls this every minute.
  void EndPeriod();

  // To measure what counting costs.
  void Switch(bool on) { on_ = on; }

 private:
  using Clock = std::chrono::steady_clock;
  struct Key {
    auto operator<=>(const Key&) const = default;

    std::string model;
    int64_t layer = 0;
    int64_t experts = 0;  // 0 for alignments alone.
    int64_t topk = 0;
  };

  // These three are called under `mutex_`.
  LayerLoad* LoadOf(const Key& key);  // Null past the limit.
  void Collect(Counter& counter);
  void Place(const Key& key, const Arrangement& arrangement);

  std::shared_ptr<Counter> Open(const Key& key, const Route& route, Device device,
                                const kernels::Plan* plan);
  std::shared_ptr<Counter> ForCall(const Key& key, const Route& route, Device device);
  void EndPeriods(const std::stop_token& stop);

  std::atomic<bool> on_ = true;
  std::mutex mutex_;
  CounterPool pool_;
  std::map<Key, LayerLoad> layers_;
  std::multimap<Key, Counter*> counters_;
  uint64_t aligned_routes_ = 0;
  uint64_t aligned_slots_ = 0;
  Clock::time_point period_began_ = Clock::now();
  std::mutex calls_mutex_;  // Also held while an RPC is counted on the host.
  std::multimap<Key, std::shared_ptr<Counter>> of_calls_;  // Until the period ends.
  std::jthread periods_{[this](const std::stop_token& stop) { EndPeriods(stop); }};
};

}  // namespace moeroute::server
