#include "client/exports.h"

#include <algorithm>

#include "client/shared_blocks.h"
#include "memory/cuda_ipc.h"

namespace moeroute::client {
namespace {

// Of allocations that no call is using. The bytes are those that only the export may be keeping.
constexpr size_t kMaxIdleExports = 64;
constexpr uint64_t kMaxIdleIpcBytes = uint64_t{1} << 30;

}  // namespace

Exports::Entry Exports::Touch(uint64_t ipc_id, const char* base) {
  const auto found = std::ranges::find_if(
      entries_, [&](const Entry& entry) { return entry->ipc_id == ipc_id && entry->base == base; });
  if (found == entries_.end()) return nullptr;
  entries_.splice(entries_.begin(), entries_, found);
  return *found;
}

absl::StatusOr<Exports::Entry> Exports::Keep(Export entry,
                                             const absl::StatusOr<uint64_t>& buffer_id) {
  entry.buffer_id = buffer_id.value_or(0);
  // Without an answer the server may have mapped it, so it is kept until the session ends.
  if (buffer_id.ok() || link_.failed())
    entries_.push_front(std::make_shared<Export>(std::move(entry)));
  RETURN_IF_ERROR(buffer_id.status());
  return entries_.front();
}

absl::StatusOr<Exports::Entry> Exports::ShareByIpc(const Tensor& tensor, const std::string& uuid) {
  if (ipc_refused_ || tensor.owner == nullptr) return nullptr;
  const absl::StatusOr<memory::CudaAllocation> allocation = memory::FindIpcAllocation(tensor);
  if (!allocation.ok()) return nullptr;
  if (Entry known = Touch(allocation->id, allocation->base)) return known;
  const absl::StatusOr<std::string> handle = memory::ExportIpc(*allocation, tensor.device);
  if (!handle.ok()) return nullptr;
  absl::StatusOr<Entry> entry =
      Keep({allocation->id, allocation->base, allocation->size, tensor.owner},
           link_.RegisterIpc(*handle, allocation->size, uuid));
  // The server is in this process, or in another PID namespace.
  ipc_refused_ = absl::IsInvalidArgument(entry.status());
  if (ipc_refused_ || absl::IsResourceExhausted(entry.status())) return nullptr;
  return entry;
}

absl::StatusOr<Exports::Entry> Exports::Share(const Tensor& tensor) {
  const std::string uuid = tensor.device.is_cuda() ? link_.UuidOnServer(tensor.device) : "";
  if (tensor.device.is_cuda() && uuid.empty()) return nullptr;
  const std::shared_ptr<memory::Shareable> block = FindSharedBlock(tensor);
  ASSIGN_OR_RETURN(const auto lock, link_.Lock(mutex_));
  if (block == nullptr) return tensor.device.is_cuda() ? ShareByIpc(tensor, uuid) : nullptr;
  const auto* base = static_cast<const char*>(block->region.data.get());
  if (Entry known = Touch(0, base)) return known;
  return Keep({0, base, block->region.size, block},
              link_.Register(block->descriptor, block->region.size, uuid));
}

absl::Status Exports::Trim() {
  ASSIGN_OR_RETURN(const auto lock, link_.Lock(mutex_));
  size_t idle = 0;
  uint64_t idle_bytes = 0;
  for (auto next = entries_.begin(); next != entries_.end();) {
    const auto entry = next++;
    if (entry->use_count() > 1) continue;
    const Export& shared = **entry;
    const uint64_t bytes = shared.ipc_id != 0 ? shared.size : 0;
    const bool dropped = shared.ipc_id == 0 && shared.owner.use_count() == 1;
    if (!dropped && idle < kMaxIdleExports && idle_bytes + bytes <= kMaxIdleIpcBytes) {
      ++idle;
      idle_bytes += bytes;
      continue;
    }
    v1::ReleaseBufferRequest request;
    request.set_session_token(link_.token());
    request.set_buffer_id(shared.buffer_id);
    RETURN_IF_ERROR(link_.Call(&transport::Stub::ReleaseBuffer, request).status());
    entries_.erase(entry);
  }
  return absl::OkStatus();
}

}  // namespace moeroute::client
