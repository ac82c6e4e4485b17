#include "client/connection.h"

#include <algorithm>
#include <bit>
#include <thread>

#include "client/shared_memory.h"
#include "transport/fork_guard.h"
#include "transport/pem.h"

namespace moeroute::client {
namespace {

// Enough for a server that is well. Any longer wait is on a thread of its own.
constexpr absl::Duration kConfirmationTime = absl::Milliseconds(200);
constexpr int64_t kStagingRow = 1 << 20;        // Staging is a matrix, since a dimension is 32-bit.
constexpr int64_t kMaxKeptStaging = 256 << 20;  // Larger staging is freed after its call.

}  // namespace

absl::StatusOr<std::shared_ptr<Connection>> Connection::Open(const transport::Address& address,
                                                             absl::Duration timeout,
                                                             const Tls& files) {
  // Read for each connection, since certificates are renewed.
  ASSIGN_OR_RETURN(const Tls pem, transport::ReadPem(files));
  std::unique_ptr<Connection> connection(new Connection(address, timeout, pem));
  RETURN_IF_ERROR(connection->link_.Open());
  return std::shared_ptr<Connection>(connection.release(), End);
}

void Connection::End(Connection* connection) {
  if (!transport::RefuseIfForked().ok()) return;  // It is the parent's.
  std::unique_ptr<Connection> ended(connection);
  if (ended->link_.HangUp(ended->link_.failed() ? absl::ZeroDuration() : kConfirmationTime)) return;
  std::thread([ended = std::move(ended)] {
    while (!ended->link_.HangUp(absl::InfiniteDuration())) continue;
  }).detach();
}

absl::StatusOr<Tensor> Connection::TakeStaging(Device device, int64_t bytes) {
  Tensor staging;
  {
    const std::lock_guard lock(mutex_);
    const auto idle = std::ranges::find(idle_staging_, device, &Tensor::device);
    if (idle != idle_staging_.end()) {
      staging = std::move(*idle);
      idle_staging_.erase(idle);
    }
  }
  if (staging.size() >= bytes) return staging;
  if (bytes < kMaxKeptStaging) bytes = static_cast<int64_t>(std::bit_ceil<uint64_t>(bytes));
  const int64_t rows = (bytes + kStagingRow - 1) / kStagingRow;
  return AllocateShared(Tensor::Matrix(DType::kUint8, rows, kStagingRow, nullptr, device));
}

void Connection::GiveBackStaging(Tensor staging) {
  if (staging.size() > kMaxKeptStaging) return;
  const std::lock_guard lock(mutex_);
  idle_staging_.push_back(std::move(staging));
}

void Connection::Quarantine(std::shared_ptr<void> owner) {
  const std::lock_guard lock(mutex_);
  quarantined_.push_back(std::move(owner));
}

}  // namespace moeroute::client
