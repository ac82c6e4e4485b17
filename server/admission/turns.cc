#include "server/admission/turns.h"

#include <absl/cleanup/cleanup.h>
#include <absl/strings/str_format.h>

#include <algorithm>

namespace moeroute::server {
namespace {

constexpr std::chrono::seconds kLongestLastTurn(1);
constexpr int kLeastLooks = 20;  // So that a pause of the server itself refuses nobody.

}  // namespace

absl::Status Turns::Take(Call& call, bool is_short, absl::FunctionRef<absl::Status()> read) {
  Request request = {call, is_short};
  absl::Cleanup if_it_throws = [&] { Leave(request).IgnoreError(); };
  absl::Status status = Await(request);
  if (status.ok()) status = read();
  std::move(if_it_throws).Cancel();
  // A client that was told of a refusal counts on its call not running, though it may have arrived.
  const absl::Status refusal = Leave(request);
  return refusal.ok() ? status : refusal;
}

size_t Turns::Calls() const {
  const std::lock_guard lock(mutex_);
  return reading_.size() + waiting_.size() + (reading_short_ != nullptr ? 1 : 0);
}

bool Turns::Grant(Request& request) {
  if (request.is_short && reading_short_ == nullptr) {
    reading_short_ = &request;
  } else if (reading_.size() < room_.turns) {
    reading_.push_back(&request);
  } else {
    return false;
  }
  request.began = Clock::now();
  request.has_turn.notify_one();
  return true;
}

absl::Status Turns::Await(Request& request) {
  {
    const std::lock_guard lock(mutex_);
    if (Grant(request)) return absl::OkStatus();
    const uint64_t alike = std::ranges::count(waiting_, request.is_short, &Request::is_short);
    if (alike + room_.turns >= room_.calls) {
      return absl::ResourceExhaustedError(absl::StrFormat(
          "the server must have at most %d requests arriving, and has that many", room_.calls));
    }
    waiting_.push_back(&request);
  }
  return request.call.WhileWanted([&] {
    std::unique_lock lock(mutex_);
    if (request.has_turn.wait_for(lock, kBetweenLooks, [&] { return request.began.has_value(); }))
      return true;
    // The earlier turns are never taken away, so that slow senders do finish.
    RefuseIfSlow(request.is_short ? *reading_short_ : *reading_.back());
    return false;
  });
}

void Turns::RefuseIfSlow(Request& request) {
  if (++request.looks < kLeastLooks || !request.refusal.ok() ||
      Clock::now() - request.began.value_or(Clock::now()) < kLongestLastTurn) {
    return;
  }
  const std::string reason = absl::StrFormat(
      "a request must arrive within %d s when it has the server's last turn and others wait, got "
      "one that did not",
      kLongestLastTurn.count());
  request.refusal = absl::ResourceExhaustedError(reason);
  request.call.Refuse(reason);
}

absl::Status Turns::Leave(Request& request) {
  const std::lock_guard lock(mutex_);
  std::erase(waiting_, &request);
  std::erase(reading_, &request);
  if (reading_short_ == &request) reading_short_ = nullptr;
  const auto next = std::ranges::find_if(waiting_, [&](Request* each) { return Grant(*each); });
  if (next != waiting_.end()) waiting_.erase(next);
  return request.refusal;
}

}  // namespace moeroute::server
