#include "server/counters.h"

#include <atomic>
#include <bit>
#include <utility>

#include "kernels/cuda/runtime.h"
#include "kernels/engine/tensor_memory.h"
#include "kernels/size_limits.h"
#include "lane/server/tally.h"

namespace moeroute::server {
namespace {

constexpr int64_t kMostCounters = 1 << 22;
constexpr int64_t kFewestIds = 64;

// Tables come in a few sizes, so that one layer can use another's.
int64_t SizeFor(int64_t counters) {
  const auto ids = static_cast<uint64_t>(std::max(counters - lane::Tally::kExperts, kFewestIds));
  return lane::Tally::kExperts + static_cast<int64_t>(std::bit_ceil(ids));
}

}  // namespace

absl::StatusOr<CounterPool::Table> CounterPool::NewTable(int64_t counters, Device device) {
  if (device.is_cuda() && !windows_.contains(device.cuda_ordinal)) {
    Window window;
    ASSIGN_OR_RETURN(window.stream, kernels::NewStream(device));
    void* pinned = nullptr;
    RETURN_IF_ERROR(kernels::OnDevice(device, [&] {
      return kernels::CudaStatus(
          cudaMallocHost(&pinned, (lane::Tally::kExperts + kMaxExperts) * sizeof(uint64_t)),
          "pinning host memory");
    }));
    window.pinned = {pinned, [device](void* done) {
                       const kernels::DeviceScope scope(device);
                       cudaFreeHost(done);
                     }};
    windows_.emplace(device.cuda_ordinal, std::move(window));
  }
  Table table = {.seen = std::vector<uint64_t>(counters)};
  ASSIGN_OR_RETURN(table.memory,
                   kernels::Allocate(Tensor::Vector(DType::kInt64, counters), device));
  RETURN_IF_ERROR(
      kernels::WriteBytes(table.seen.data(), table.memory.span_bytes(), table.memory.data, device));
  counters_ += counters;
  return table;
}

std::optional<CounterPool::Table> CounterPool::Take(int64_t counters, Device device) {
  const int64_t size = SizeFor(counters);
  if (auto used = free_.extract({device.cuda_ordinal, size})) return std::move(used.mapped());
  if (counters_ + size > kMostCounters) return std::nullopt;
  absl::StatusOr<Table> table = NewTable(size, device);
  return table.ok() ? std::optional(*std::move(table)) : std::nullopt;
}

void CounterPool::GiveBack(Table table) {
  const std::pair key = {table.memory.device.cuda_ordinal, table.memory.size()};
  free_.emplace(key, std::move(table));
}

absl::StatusOr<uint64_t*> CounterPool::Fetch(const Tensor& memory) {
  if (!memory.device.is_cuda()) return memory.as<uint64_t>();
  const Window& window = windows_.at(memory.device.cuda_ordinal);
  const Tensor copy = kernels::DenseAt(memory, window.pinned.get(), Device::Cpu());
  RETURN_IF_ERROR(kernels::Copy(memory, copy, window.stream.get()));
  RETURN_IF_ERROR(kernels::Synchronize(memory.device, window.stream.get()));
  return copy.as<uint64_t>();
}

std::vector<uint64_t> CounterPool::Gained(Table& table) {
  std::vector<uint64_t> gained(table.seen.size());
  const absl::StatusOr<uint64_t*> counters = Fetch(table.memory);
  for (size_t i = 0; counters.ok() && i < gained.size(); ++i) {
    const uint64_t now = std::atomic_ref((*counters)[i]).load();
    gained[i] = now - std::exchange(table.seen[i], now);
  }
  return gained;
}

}  // namespace moeroute::server
