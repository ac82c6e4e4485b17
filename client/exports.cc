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

absl::StatusOr<Exports::Entry> Exports::Register(Export entry, v1::RegisterBufferRequest& request) {
  request.set_session_token(link_.token());
  request.set_size_bytes(entry.size);
  const auto response = link_.Call(&Stub::RegisterBuffer, request);
  entry.buffer_id = response.ok() ? response->buffer_id() : 0;
  // Without an answer the server may have mapped it, so it is kept until the session ends.
  if (response.ok() || link_.failed())
    entries_.push_front(std::make_shared<Export>(std::move(entry)));
  RETURN_IF_ERROR(response.status());
  return entries_.front();
}

absl::StatusOr<Exports::Entry> Exports::ShareByIpc(const Tensor& tensor, const std::string& uuid) {
  if (ipc_refused_ || tensor.owner == nullptr) return nullptr;
  const absl::StatusOr<memory::CudaAllocation> allocation = memory::FindIpcAllocation(tensor);
  if (!allocation.ok()) return nullptr;
  if (Entry known = Touch(allocation->id, allocation->base)) return known;
  const absl::StatusOr<std::string> handle = memory::ExportIpc(*allocation, tensor.device);
  if (!handle.ok()) return nullptr;
  v1::RegisterBufferRequest request;
  request.set_device_uuid(uuid);
  request.set_cuda_ipc_handle(*handle);
  absl::StatusOr<Entry> entry =
      Register({allocation->id, allocation->base, allocation->size, tensor.owner}, request);
  // The server is in this process, or in another PID namespace.
  ipc_refused_ = absl::IsInvalidArgument(entry.status());
  if (ipc_refused_ || absl::IsResourceExhausted(entry.status())) return nullptr;
  return entry;
}

absl::StatusOr<Exports::Entry> Exports::Share(const Tensor& tensor) {
  const std::string uuid = tensor.device.is_cuda() ? link_.UuidOnServer(tensor.device) : "";
  if (tensor.device.is_cuda() && uuid.empty()) return nullptr;
  const std::shared_ptr<memory::Shareable> block = FindSharedBlock(tensor);
  const std::lock_guard lock(mutex_);
  if (block == nullptr) return tensor.device.is_cuda() ? ShareByIpc(tensor, uuid) : nullptr;
  const auto* base = static_cast<const char*>(block->region.data.get());
  if (Entry known = Touch(0, base)) return known;
  v1::RegisterBufferRequest request;
  request.set_device_uuid(uuid);
  ASSIGN_OR_RETURN(const uint64_t descriptor_id, link_.SendDescriptor(block->descriptor));
  request.set_descriptor_id(descriptor_id);
  return Register({0, base, block->region.size, block}, request);
}

absl::Status Exports::Trim() {
  const std::lock_guard lock(mutex_);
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
    RETURN_IF_ERROR(link_.Call(&Stub::ReleaseBuffer, request).status());
    entries_.erase(entry);
  }
  return absl::OkStatus();
}

}  // namespace moeroute::client
