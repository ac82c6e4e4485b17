#pragma once

#include <absl/functional/function_ref.h>
#include <absl/status/status.h>

#include <chrono>
#include <condition_variable>
#include <mutex>
#include <optional>
#include <vector>

#include "server/admission/machine.h"
#include "server/call.h"

namespace moeroute::server {

// Lets a few requests arrive at a time, while HTTP/2's flow control holds the others back, since
// gRPC does not tell a request's length until it has it all. One more turn is kept for those that
// are said to be short. Thread-safe.
class Turns {
 public:
  explicit Turns(RequestRoom room) : room_(room) {}

  // Calls read() in that call's turn.
  absl::Status Take(Call& call, bool is_short, absl::FunctionRef<absl::Status()> read);

  const RequestRoom& room() const { return room_; }
  // Those that have a turn or wait for one.
  size_t Calls() const;

 private:
  using Clock = std::chrono::steady_clock;

  struct Request {
    Call& call;
    bool is_short;
    std::optional<Clock::time_point> began;
    int looks = 0;  // By those that wait for its turn.
    absl::Status refusal;
    std::condition_variable has_turn;
  };

  absl::Status Await(Request& request);
  bool Grant(Request& request);
  static void RefuseIfSlow(Request& request);
  absl::Status Leave(Request& request);

  const RequestRoom room_;
  mutable std::mutex mutex_;
  std::vector<Request*> reading_;  // In the order in which they began.
  Request* reading_short_ = nullptr;
  std::vector<Request*> waiting_;
};

}  // namespace moeroute::server
