#pragma once

#include <absl/functional/function_ref.h>

#include <memory>

#include "kernels/cuda/runtime.h"

namespace moeroute::lane {

// Keeps a lane's calls in order whichever streams they come on. With its GPU current, from one
// thread at a time.
class StreamOrder {
 public:
  static absl::StatusOr<StreamOrder> Create();

  // `call` queues kernels on `stream`. Calls in different graphs, or in and out of one, are for the
  // user to order.
  absl::Status Queue(Stream stream, absl::FunctionRef<absl::Status()> call);
  // Waits for the calls that were not captured, and for nothing that came after them.
  absl::Status Drain() const;
  bool captured() const { return captured_.made; }

 private:
  struct LastCall {
    std::shared_ptr<CUevent_st> done;
    Stream stream = nullptr;
    unsigned long long capture = 0;
    bool made = false;
  };

  StreamOrder() = default;

  LastCall eager_;
  LastCall captured_;
};

}  // namespace moeroute::lane
