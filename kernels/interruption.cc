#include "kernels/interruption.h"

#include <utility>

namespace moeroute::kernels {
namespace {

constexpr std::chrono::milliseconds kBetweenQuestions(50);

thread_local Interruption* innermost = nullptr;

}  // namespace

Interruption::Interruption(absl::FunctionRef<bool()> wanted)
    : wanted_(wanted), outer_(std::exchange(innermost, this)) {}

Interruption::~Interruption() { innermost = outer_; }

bool Interruption::Wanted() { return innermost != nullptr && innermost->wanted_(); }

absl::Status Interruption::Check() {
  if (innermost == nullptr) return absl::OkStatus();
  const auto now = std::chrono::steady_clock::now();
  auto& asked = innermost->asked_;
  if (asked == decltype(now)()) asked = now;
  if (now - asked < kBetweenQuestions) return absl::OkStatus();
  asked = now;
  return Wanted() ? absl::CancelledError("the call was interrupted") : absl::OkStatus();
}

}  // namespace moeroute::kernels
