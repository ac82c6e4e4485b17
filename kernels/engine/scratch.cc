#include "kernels/engine/scratch.h"

#include <algorithm>
#include <bit>

#include "kernels/cuda/runtime.h"

namespace moeroute::kernels {
namespace {

constexpr std::string_view kDoing = "allocating scratch memory";

}  // namespace

absl::Status ScratchPool::Open(Device gpu) {
  device_ = gpu;
  const cudaMemPoolProps properties = {.allocType = cudaMemAllocationTypePinned,
                                       .location = {cudaMemLocationTypeDevice, gpu.cuda_ordinal}};
  RETURN_IF_ERROR(CudaStatus(cudaMemPoolCreate(&pool_, &properties), kDoing));
  uint64_t kept_bytes = 64 << 20;
  return CudaStatus(cudaMemPoolSetAttribute(pool_, cudaMemPoolAttrReleaseThreshold, &kept_bytes),
                    kDoing);
}

absl::StatusOr<std::shared_ptr<void>> ScratchPool::Take(size_t bytes, cudaStream_t stream) {
  if (bytes == 0) return nullptr;
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  unsigned long long capture = 0;

  RETURN_IF_ERROR(CudaStatus(cudaStreamGetCaptureInfo(stream, &status, &capture), kDoing));
  void* data = nullptr;
  if (status == cudaStreamCaptureStatusActive) {
    ASSIGN_OR_RETURN(data, TakeForGraph(bytes, stream, capture));
    return std::shared_ptr<void>(std::shared_ptr<void>(), data);
  }
  RETURN_IF_ERROR(CudaStatus(cudaMallocFromPoolAsync(&data, bytes, pool_, stream), kDoing));
  return std::shared_ptr<void>(data, [stream](void* used) { cudaFreeAsync(used, stream); });
}

absl::StatusOr<void*> ScratchPool::TakeForGraph(size_t bytes, cudaStream_t stream,
                                                unsigned long long capture) {
  bytes = std::bit_ceil(bytes);
  // No CUDA call is made under the lock, which CUDA's callback takes.
  std::unique_lock lock(mutex_);
  for (const GraphBlock& block : graph_blocks_) {
    if (block.in_use && block.capture == capture && block.stream == stream &&
        block.bytes >= bytes) {
      return block.data;
    }
  }
  auto block = std::ranges::find_if(graph_blocks_, [bytes](const GraphBlock& candidate) {
    return !candidate.in_use && candidate.bytes == bytes;
  });
  if (block == graph_blocks_.end()) {
    lock.unlock();
    void* data = nullptr;
    RETURN_IF_ERROR(CudaStatus(cudaMalloc(&data, bytes), kDoing));
    lock.lock();
    block = graph_blocks_.insert(graph_blocks_.end(), {data, bytes});
  }
  block->in_use = true;
  block->capture = capture;
  block->stream = stream;
  lock.unlock();

  const auto give_back = [this](GraphBlock* returned) {
    const std::lock_guard guard(mutex_);
    returned->in_use = false;
  };
  RETURN_IF_ERROR(
      KeepInGraph(device_, stream, [&] { return std::shared_ptr<void>(&*block, give_back); }));
  return block->data;
}

}  // namespace moeroute::kernels
