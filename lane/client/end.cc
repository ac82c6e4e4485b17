#include "lane/client/end.h"

#include <bit>
#include <cstdlib>

#include "kernels/engine/tensor_memory.h"
#include "memory/pinned.h"
#include "memory/reaper.h"
#include "transport/fork_guard.h"

namespace moeroute::lane {

namespace {

memory::Reaper& TheReaper() {
  // It stops before CUDA does, but a lane may hand it memory even after that.
  static memory::Reaper* const kReaper = [] {
    std::atexit([] {
      if (transport::RefuseIfForked().ok()) kReaper->Stop();
    });
    return new memory::Reaper;
  }();
  return *kReaper;
}

}  // namespace

std::shared_ptr<void> FreedLater(std::shared_ptr<void> object) {
  return TheReaper().Adopt(std::move(object));
}

void AwaitFrees() { TheReaper().Await(); }

absl::StatusOr<std::unique_ptr<End>> End::Open(Device device) {
  std::unique_ptr<End> end(new End(device));
  if (!device.is_cuda()) return end;
  RETURN_IF_ERROR(kernels::OnDevice(device, [&]() -> absl::Status {
    AwaitFrees();
    ASSIGN_OR_RETURN(end->gpu_, kernels::InfoOf(device));
    for (const cudaError_t error : {LoadCallKernels(), LoadSmallStepKernel(end->gpu_)})
      RETURN_IF_ERROR(kernels::CudaStatus(error, "loading the kernels"));
    ASSIGN_OR_RETURN(end->order_, StreamOrder::Create());
    end->held_ = FreedLater(end->kept_);
    return absl::OkStatus();
  }));
  return end;
}

End::~End() {
  kept_ = nullptr;  // So that held_ is the last.
  const kernels::DeviceScope scope(device_);
  if (order_) order_->Drain().IgnoreError();
  order_.reset();
}

absl::StatusOr<memory::Region> End::Reach(const memory::Region& region) {
  ASSIGN_OR_RETURN(memory::Region seen, memory::SeenFrom(device_, region));
  Keep(seen.data);
  return seen;
}

absl::StatusOr<memory::Region> End::Allocate(int64_t bytes, bool zeros) {
  constexpr int64_t kRow = 256;
  const Tensor shape = Tensor::Matrix(DType::kUint8, bytes / kRow + 1, kRow);
  ASSIGN_OR_RETURN(const Tensor tensor, kernels::Allocate(shape, device_));
  memory::Region region = {tensor.owner, static_cast<uint64_t>(bytes), device_};
  if (!device_.is_cuda()) {
    std::memset(tensor.data, 0, bytes);
    return region;
  }
  region.data = FreedLater(region.data);
  Keep(region.data);
  if (!zeros) return region;
  ASSIGN_OR_RETURN(const std::shared_ptr<CUstream_st> stream, kernels::NewStream(device_));
  RETURN_IF_ERROR(kernels::OnDevice(device_, [&] {
    return kernels::CudaStatus(cudaMemsetAsync(tensor.data, 0, bytes, stream.get()),
                               "clearing GPU memory");
  }));
  RETURN_IF_ERROR(kernels::Synchronize(device_, stream.get()));
  return region;
}

absl::StatusOr<std::shared_ptr<void>> End::Scratch(size_t bytes) {
  if (bytes > scratch_.size) {
    // Graphs may still use the smaller ones.
    ASSIGN_OR_RETURN(scratch_,
                     Allocate(static_cast<int64_t>(std::bit_ceil(bytes)), /*zeros=*/false));
  }
  return scratch_.data;
}

absl::Status End::InOrder(Stream stream, absl::FunctionRef<absl::Status()> calls) {
  if (!order_) return calls();
  return kernels::OnDevice(device_, [&] { return order_->Queue(stream, calls); });
}

absl::Status End::Drain(Stream stream) const {
  if (!order_) return absl::OkStatus();
  RETURN_IF_ERROR(kernels::Synchronize(device_, stream));
  return kernels::OnDevice(device_, [&] { return order_->Drain(); });
}

}  // namespace moeroute::lane
