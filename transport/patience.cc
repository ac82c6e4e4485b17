#include "transport/patience.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "kernels/status.h"

namespace moeroute::transport {
namespace {

constexpr absl::Duration kSlice = absl::Milliseconds(20);

thread_local Patience* outermost = nullptr;
thread_local const Interruption* interruption = nullptr;

}  // namespace

Patience::Patience() {
  if (outermost == nullptr) outermost = this;
}

Patience::~Patience() {
  if (outermost == this) outermost = nullptr;
}

absl::Duration Patience::Left(absl::Duration timeout) {
  return outermost != nullptr ? std::max(timeout - outermost->spent_, absl::ZeroDuration())
                              : timeout;
}

absl::Status Patience::Await(absl::Duration timeout, absl::FunctionRef<bool(absl::Duration)> done) {
  const Patience at_least_this_wait;
  while (true) {
    const auto before = std::chrono::steady_clock::now();
    const bool finished = done(std::min(Left(timeout), kSlice));
    const bool interrupted = !finished && interruption != nullptr && interruption->wanted_();
    outermost->spent_ += absl::FromChrono(std::chrono::steady_clock::now() - before);
    if (finished) return absl::OkStatus();
    if (interrupted) return absl::CancelledError("the wait was interrupted");
    if (Left(timeout) == absl::ZeroDuration())
      return absl::DeadlineExceededError("no answer within " + absl::FormatDuration(timeout));
  }
}

absl::StatusOr<std::unique_lock<std::timed_mutex>> Patience::Lock(std::timed_mutex& mutex,
                                                                  absl::Duration timeout) {
  std::unique_lock lock(mutex, std::try_to_lock);
  if (lock) return lock;
  RETURN_IF_ERROR(Await(timeout, [&](absl::Duration slice) {
    return lock.try_lock_for(absl::ToChronoNanoseconds(slice));
  }));
  return lock;
}

Interruption::Interruption(absl::FunctionRef<bool()> wanted)
    : wanted_(wanted), outer_(std::exchange(interruption, this)) {}

Interruption::~Interruption() { interruption = outer_; }

}  // namespace moeroute::transport
