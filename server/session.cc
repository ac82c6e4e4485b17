#include "server/session.h"

#include "kernels/status.h"
#include "proto/secret.h"
#include "proto/wire_limits.h"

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
  std::unique_lock lock(mutex_);
  if (entries_.size() >= max_count_) {
    return absl::ResourceExhaustedError(absl::StrFormat(
        "a session must have at most %d %s, and this one has that many", max_count_, plural_));
  }
  if (bytes > max_bytes_ - bytes_) {
    return absl::ResourceExhaustedError(
        absl::StrFormat("a session's %s must have at most %d bytes, got %d on top of %d", plural_,
                        max_bytes_, bytes, bytes_));
  }
  const uint64_t id = NextId();
  entries_[id].bytes = bytes;
  bytes_ += bytes;
  lock.unlock();
  absl::StatusOr<std::shared_ptr<T>> object = make();
  lock.lock();
  if (!object.ok()) {
    entries_.erase(id);
    bytes_ -= bytes;
    return object.status();
  }
  entries_[id].object = *std::move(object);
  return id;
}

template <class T>
absl::StatusOr<std::shared_ptr<T>> Table<T>::Find(uint64_t id, std::string_view owner) {
  const std::lock_guard lock(mutex_);
  const auto entry = entries_.find(id);
  if (entry != entries_.end() && entry->second.object != nullptr) return entry->second.object;
  return absl::NotFoundError(absl::StrFormat("%s%s%s must name one of this session's %s, got %d",
                                             owner, owner.empty() ? "" : ".", field_, plural_, id));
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
  bytes_ -= entry.mapped().bytes;
  return std::move(entry.mapped().object);
}

template class Table<memory::Descriptor>;
template class Table<Buffer>;
template class Table<kernels::Plan>;
template class Table<ServedLane>;

Session::Session(memory::Descriptor connection)
    : token(proto::NewSecret()),
      socket(std::make_shared<memory::Descriptor>(std::move(connection))),
      descriptors("descriptor_id", "unused descriptors", proto::kMaxPendingDescriptors, 0),
      buffers("buffer_id", "buffers", proto::kMaxBuffers, proto::kMaxBufferBytes),
      plans("plan_id", "plans", proto::kMaxPlans, proto::kMaxPlanBytes),
      lanes("", "lanes", proto::kMaxLanes, proto::kMaxBufferBytes) {}

std::shared_ptr<Session> Sessions::Open(memory::Descriptor connection) {
  auto session = std::make_shared<Session>(std::move(connection));
  const std::lock_guard lock(mutex_);
  return by_token_[session->token] = session;
}

void Sessions::Close(const Session& session) {
  const std::lock_guard lock(mutex_);
  by_token_.erase(session.token);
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
