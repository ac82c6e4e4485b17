#pragma once

#include <map>
#include <mutex>

#include "proto/routing.pb.h"
#include "server/executor.h"
#include "server/lane/tally.h"

namespace moeroute::server {

// The routes to each expert of each layer, and the padding of alignments. They are counted on the
// device that holds them, so a graph's replays count too. Thread-safe.
class Load {
 public:
  // How to count a route's load, but for where its outputs are. It counts nothing past a limit on
  // the kinds of layer.
  Tally For(const Route& route, int64_t default_layer, Device device);
  static Tally WithOutputs(Tally tally, const Route::Outputs& out);

  // Counts a call that has finished, if it is a route or an alignment.
  void Count(const kernels::Operator& op, const Executor& executor);
  // Adds up all devices. Waits for no step.
  void Read(v1::GetActivityResponse& activity);

  // To measure what counting costs.
  void SwitchOff() { on_ = false; }

 private:
  using Key = std::tuple<int64_t, int64_t, int>;  // Layer, experts, CUDA ordinal.

  uint64_t* CountersFor(const Key& key);

  std::atomic<bool> on_ = true;
  std::mutex mutex_;
  std::map<Key, Tensor> tables_;
};

}  // namespace moeroute::server
