#pragma once

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>

#include <array>
#include <memory>
#include <mutex>
#include <string_view>

#include "server/admission/machine.h"
#include "server/admission/turns.h"
#include "transport/wire_limits.h"

namespace moeroute::server {

enum class Resource : uint8_t {
  kThreads,
  kSessions,
  kDescriptors,
  kBuffers,
  kPlans,
  kLanes,
  kCalls,
  kReadings,
  kStandardCalls,
  kInlineOutputs,
  kMemory,  // Messages and scratch.
  kCount
};

std::string_view PluralOf(Resource resource);

// All that a call or a lane needs is taken here before it is used. Past a session's limit, the
// server's or the machine's, the answer is RESOURCE_EXHAUSTED. Thread-safe.
class Admission {
 public:
  // What one session has, or all of them.
  using Account = std::array<transport::Limit, static_cast<size_t>(Resource::kCount)>;
  // Counts one thing for as long as it is held, which must not outlive this or its account.
  using Lease = std::shared_ptr<void>;
  using Allocate = absl::FunctionRef<absl::Status()>;

  // The machine's memory is set aside for as long as the lease is held.
  absl::StatusOr<Lease> Take(Resource resource, uint64_t bytes = 0, Account* session = nullptr);
  // Here only during allocate(), after which the machine counts it as used.
  absl::StatusOr<Lease> Take(Resource resource, uint64_t bytes, Account* session,
                             Allocate allocate);
  // The pages of a client's memfd, if the server would have to pay for them.
  absl::Status TakePages(int memfd, uint64_t bytes) { return memory_.Populate(memfd, bytes); }
  // Calls read() once there is room for the longest request.
  absl::Status TakeTurn(Call& call, bool is_short, Allocate read) {
    return turns_.Take(call, is_short, read);
  }
  // Whether a new client leaves open files for those that are there.
  absl::Status CheckRoomForClient() const;

  transport::Limit Used(Resource resource) const;
  const Turns& turns() const { return turns_; }

 private:
  absl::StatusOr<Lease> Count(Resource resource, uint64_t bytes, Account* session);
  absl::StatusOr<Lease> SetAside(Resource resource, uint64_t bytes);

  MemoryRoom memory_;
  Turns turns_{RequestRoom::Under(memory_.Limit())};
  const uint64_t most_threads_ = MostThreads();
  mutable std::mutex mutex_;
  Account used_ = {};
};

}  // namespace moeroute::server
