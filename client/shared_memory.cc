#include "client/shared_memory.h"

#include <algorithm>
#include <map>
#include <mutex>

#include "client/shared_blocks.h"
#include "kernels/engine/call.h"
#include "kernels/engine/tensor_memory.h"
#include "memory/cuda_vmm.h"
#include "memory/host.h"

namespace moeroute {
namespace {

// Every live block, by address. CUDA's unified addressing keeps host and GPU addresses apart.
struct Blocks {
  static Blocks& Get() {
    static auto* const kBlocks = new Blocks;
    return *kBlocks;
  }

  std::mutex mutex;
  std::map<const void*, std::weak_ptr<memory::Shareable>, std::greater<>> by_address;
};

}  // namespace

absl::StatusOr<Tensor> AllocateShared(const Tensor& shape) {
  Tensor tensor = kernels::DenseAt(shape, nullptr, shape.device);
  RETURN_IF_ERROR(kernels::CheckShape({"shape", kernels::Role::kOutput, &tensor}));
  const uint64_t size = std::max<int64_t>(kernels::DenseBytes(tensor), 1);
  ASSIGN_OR_RETURN(memory::Shareable created, shape.device.is_cuda()
                                                  ? memory::CreateVmm(size, shape.device)
                                                  : memory::CreateHost(size));
  tensor.data = created.region.data.get();
  const auto forget = [](memory::Shareable* block) {
    const std::unique_ptr<memory::Shareable> unmapped_last(block);
    const std::lock_guard lock(Blocks::Get().mutex);
    Blocks::Get().by_address.erase(block->region.data.get());
  };
  const std::shared_ptr<memory::Shareable> block(new memory::Shareable(std::move(created)), forget);
  tensor.owner = block;
  const std::lock_guard lock(Blocks::Get().mutex);
  Blocks::Get().by_address[tensor.data] = block;
  return tensor;
}

std::shared_ptr<memory::Shareable> client::FindSharedBlock(const Tensor& tensor) {
  std::shared_ptr<memory::Shareable> block;
  {
    const std::lock_guard lock(Blocks::Get().mutex);
    const auto below = Blocks::Get().by_address.lower_bound(tensor.data);
    if (below != Blocks::Get().by_address.end()) block = below->second.lock();
  }
  if (block == nullptr || block->region.device != tensor.device) return nullptr;
  const uint64_t offset = tensor.as<char>() - static_cast<char*>(block->region.data.get());
  return offset + tensor.span_bytes() <= block->region.size ? block : nullptr;
}

}  // namespace moeroute
