#include "server/session.h"

#include "kernels/status.h"
#include "transport/secret.h"

namespace moeroute::server {
namespace {

uint64_t NextId() {
  static std::atomic<uint64_t> last = 0;
  return ++last;
}

}  // namespace

template <class T>
absl::StatusOr<uint64_t> Table<T>::Add(
    uint64_t bytes, absl::FunctionRef<absl::StatusOr<std::shared_ptr<T>>()> make) {
  std::shared_ptr<T> object;
  const auto allocate = [&]() -> absl::Status {
    ASSIGN_OR_RETURN(object, make());
    return absl::OkStatus();
  };
  ASSIGN_OR_RETURN(Admission::Lease lease, admission_.Take(resource_, bytes, &account_, allocate));
  const uint64_t id = NextId();
  const std::lock_guard lock(mutex_);
  entries_[id] = {std::move(object), std::move(lease)};
  return id;
}

template <class T>
absl::StatusOr<std::shared_ptr<T>> Table<T>::Find(uint64_t id, std::string_view owner) {
  const std::lock_guard lock(mutex_);
  const auto entry = entries_.find(id);
  if (entry != entries_.end()) return entry->second.object;
  return absl::NotFoundError(absl::StrFormat("%s%s%s must name one of this session's %s, got %d",
                                             owner, owner.empty() ? "" : ".", field_,
                                             PluralOf(resource_), id));
}

template <class T>
absl::StatusOr<std::shared_ptr<T>> Table<T>::Remove(uint64_t id) {
  RETURN_IF_ERROR(Find(id).status());
  std::unique_lock lock(mutex_);
  auto entry = entries_.extract(id);
  if (entry.empty()) {  // Another thread was quicker.
    lock.unlock();
    return Find(id);
  }
  return std::move(entry.mapped().object);
}

template class Table<memory::Descriptor>;
template class Table<Buffer>;
template class Table<kernels::Plan>;
template class Table<lane::ServedLane>;

Session::Session(memory::Descriptor connection, pid_t client, Admission::Lease place,
                 Admission& admission)
    : lease(std::move(place)),
      id(NextId()),
      pid(client),
      token(transport::NewSecret()),
      socket(std::make_shared<memory::Descriptor>(std::move(connection))),
      descriptors("descriptor_id", Resource::kDescriptors, admission, account),
      buffers("buffer_id", Resource::kBuffers, admission, account),
      plans("plan_id", Resource::kPlans, admission, account),
      lanes("", Resource::kLanes, admission, account) {}

absl::StatusOr<std::shared_ptr<Session>> Sessions::Open(memory::Descriptor& connection,
                                                        pid_t client) {
  RETURN_IF_ERROR(admission_.CheckRoomForClient());
  ASSIGN_OR_RETURN(Admission::Lease place, admission_.Take(Resource::kSessions));
  auto session =
      std::make_shared<Session>(std::move(connection), client, std::move(place), admission_);
  const std::lock_guard lock(mutex_);
  return by_token_[session->token] = session;
}

std::vector<Sessions::Record> Sessions::Records() {
  const std::lock_guard lock(mutex_);
  std::vector<Record> records(ended_.begin(), ended_.end());
  records.push_back(earlier_);
  for (const auto& [token, session] : by_token_)
    records.push_back({session->id, session->pid, session->traffic, true});
  return records;
}

void Sessions::Close(const Session& session) {
  constexpr size_t kMostEnded = 256;
  const std::lock_guard lock(mutex_);
  if (by_token_.contains(session.token) && session.traffic->calls + session.traffic->fallbacks > 0)
    ended_.push_back({session.id, session.pid, session.traffic});
  by_token_.erase(session.token);
  if (ended_.size() <= kMostEnded) return;
  for (const auto count :
       {&Traffic::calls, &Traffic::timed_calls, &Traffic::nanoseconds, &Traffic::fallbacks})
    (*earlier_.traffic).*count += (*ended_.front().traffic).*count;
  ended_.pop_front();
}

absl::StatusOr<std::shared_ptr<Session>> Sessions::Find(std::string_view field,
                                                        const std::string& token) {
  const std::lock_guard lock(mutex_);
  const auto session = by_token_.find(token);
  if (session != by_token_.end()) return session->second;
  // A mistyped token is nearly a secret, so it is not repeated.
  return absl::UnauthenticatedError(absl::StrFormat(
      "%s must be the token of an open session, got %d bytes that are not", field, token.size()));
}

}  // namespace moeroute::server
