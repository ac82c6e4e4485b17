// Every wait for a server goes through these. So the waits of one call share one time-out, and can
// be interrupted. Time that a call spends on its own work, or on its stream, does not count.
#pragma once

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include <mutex>

namespace moeroute::transport {

// While it lasts, this thread's waits add up towards one time-out. One that is inside another
// changes nothing.
class Deadline {
 public:
  Deadline();
  Deadline(const Deadline&) = delete;
  ~Deadline();

  // What the waits so far have left of a time-out.
  static absl::Duration Left(absl::Duration timeout);
  // Calls `done`, which may wait for as long as it is told, until it returns true.
  // DeadlineExceeded if nothing is left first; Cancelled if the thread is interrupted.
  static absl::Status Await(absl::Duration timeout, absl::FunctionRef<bool(absl::Duration)> done);
  // For a mutex whose holder may be waiting for the server.
  static absl::StatusOr<std::unique_lock<std::timed_mutex>> Lock(std::timed_mutex& mutex,
                                                                 absl::Duration timeout);

 private:
  absl::Duration spent_;
};

}  // namespace moeroute::transport
