#include "server/admission/admission.h"

#include "kernels/status.h"

namespace moeroute::server {
namespace {

using transport::kServerLimits;
using transport::kSessionLimits;
using transport::Limit;

struct Rule {
  std::string_view plural;
  Limit server;
  Limit session = server;
  bool are_clients_bytes = false;  // Which are only mapped.
};

// In the order of Resource.
constexpr auto kRules = std::to_array<Rule>({
    {"threads for calls", {}},  // As many as the machine's limits allow.
    {"sessions", transport::kSessions},
    {"unused descriptors", kServerLimits.descriptors, kSessionLimits.descriptors},
    {"buffers", kServerLimits.buffers, kSessionLimits.buffers, true},
    {"plans", kServerLimits.plans, kSessionLimits.plans},
    {"lanes", kServerLimits.lanes, kSessionLimits.lanes, true},
    {"calls in flight", kServerLimits.calls, kSessionLimits.calls},
    {"readings of its activity in flight", transport::kReadings},
    {"calls of health and reflection in flight", transport::kStandardCalls},
    {"inline outputs", transport::kInlineOutputs},
    {"messages and scratch", {UINT64_MAX, UINT64_MAX}},
});
static_assert(kRules.size() == static_cast<size_t>(Resource::kCount));

template <class Table>
auto& For(Resource resource, Table& table) {
  return table[static_cast<size_t>(resource)];
}

absl::Status CheckFits(std::string_view owner, std::string_view plural, Limit limit, Limit used,
                       uint64_t bytes) {
  if (used.count >= limit.count) {
    return absl::ResourceExhaustedError(absl::StrFormat(
        "%s must have at most %d %s, and this one has that many", owner, limit.count, plural));
  }
  if (bytes <= limit.bytes - used.bytes) return absl::OkStatus();
  return absl::ResourceExhaustedError(
      absl::StrFormat("%s's %s must have at most %d bytes, got %d on top of %d", owner, plural,
                      limit.bytes, bytes, used.bytes));
}

}  // namespace

std::string_view PluralOf(Resource resource) { return For(resource, kRules).plural; }

absl::StatusOr<Admission::Lease> Admission::Count(Resource resource, uint64_t bytes,
                                                  Account* session) {
  const Rule& rule = For(resource, kRules);
  const Limit limit = resource == Resource::kThreads ? Limit{most_threads_} : rule.server;
  const auto add = [=, this](int sign) {
    for (Account* account : {session, &used_}) {
      if (account == nullptr) continue;
      For(resource, *account).count += sign;
      For(resource, *account).bytes += sign * bytes;
    }
  };
  {
    const std::lock_guard lock(mutex_);
    if (session != nullptr) {
      RETURN_IF_ERROR(
          CheckFits("a session", rule.plural, rule.session, For(resource, *session), bytes));
    }
    RETURN_IF_ERROR(CheckFits("the server", rule.plural, limit, For(resource, used_), bytes));
    add(1);
  }
  return Lease(this, [this, add](void*) {
    const std::lock_guard lock(mutex_);
    add(-1);
  });
}

absl::StatusOr<Admission::Lease> Admission::SetAside(Resource resource, uint64_t bytes) {
  return For(resource, kRules).are_clients_bytes ? memory_.SetAsideAddresses(bytes)
                                                 : memory_.SetAside(bytes);
}

absl::StatusOr<Admission::Lease> Admission::Take(Resource resource, uint64_t bytes,
                                                 Account* session) {
  ASSIGN_OR_RETURN(Lease counted, Count(resource, bytes, session));
  ASSIGN_OR_RETURN(const Lease room, SetAside(resource, bytes));
  return room == nullptr ? counted : std::make_shared<std::pair<Lease, Lease>>(counted, room);
}

absl::StatusOr<Admission::Lease> Admission::Take(Resource resource, uint64_t bytes,
                                                 Account* session, Allocate allocate) {
  ASSIGN_OR_RETURN(Lease counted, Count(resource, bytes, session));
  ASSIGN_OR_RETURN(const Lease room, SetAside(resource, bytes));
  RETURN_IF_ERROR(allocate());
  return counted;
}

absl::Status Admission::CheckRoomForClient() const {
  return CheckDescriptorRoom(Used(Resource::kSessions).count);
}

Limit Admission::Used(Resource resource) const {
  const std::lock_guard lock(mutex_);
  return For(resource, used_);
}

}  // namespace moeroute::server
