#include "transport/deadline.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "kernels/interruption.h"
#include "kernels/status.h"

namespace moeroute::transport {
namespace {

constexpr absl::Duration kSlice = absl::Milliseconds(20);

thread_local Deadline* outermost = nullptr;

}  // namespace

Deadline::Deadline() {
  if (outermost == nullptr) outermost = this;
}

Deadline::~Deadline() {
  if (outermost == this) outermost = nullptr;
}

absl::Duration Deadline::Left(absl::Duration timeout) {
  return outermost != nullptr ? std::max(timeout - outermost->spent_, absl::ZeroDuration())
                              : timeout;
}

absl::Status Deadline::Await(absl::Duration timeout, absl::FunctionRef<bool(absl::Duration)> done) {
  const Deadline at_least_this_wait;
  while (true) {
    const auto before = std::chrono::steady_clock::now();
    const bool finished = done(std::min(Left(timeout), kSlice));
    const bool interrupted = !finished && kernels::Interruption::Wanted();
    outermost->spent_ += absl::FromChrono(std::chrono::steady_clock::now() - before);
    if (finished) return absl::OkStatus();
    if (interrupted) return absl::CancelledError("the wait was interrupted");
    if (Left(timeout) == absl::ZeroDuration())
      return absl::DeadlineExceededError("no answer within " + absl::FormatDuration(timeout));
  }
}

absl::StatusOr<std::unique_lock<std::timed_mutex>> Deadline::Lock(std::timed_mutex& mutex,
                                                                  absl::Duration timeout) {
  std::unique_lock lock(mutex, std::try_to_lock);
  if (lock) return lock;
  RETURN_IF_ERROR(Await(timeout, [&](absl::Duration slice) {
    return lock.try_lock_for(absl::ToChronoNanoseconds(slice));
  }));
  return lock;
}

}  // namespace moeroute::transport
