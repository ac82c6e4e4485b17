#include "memory/pinned.h"

#include "kernels/cuda/runtime.h"

namespace moeroute::memory {

absl::StatusOr<Region> SeenFrom(Device device, const Region& region) {
  if (!device.is_cuda() || region.device.is_cuda()) return region;
  return kernels::OnDevice(device, [&]() -> absl::StatusOr<Region> {
    constexpr std::string_view kPinning = "pinning host memory";
    RETURN_IF_ERROR(kernels::CudaStatus(
        cudaHostRegister(region.data.get(), region.size, cudaHostRegisterMapped), kPinning));
    const std::shared_ptr<void> pinned(region.data.get(),
                                       [device, mapping = region.data](void* host) {
                                         const kernels::DeviceScope scope(device);
                                         cudaHostUnregister(host);
                                       });
    void* address = nullptr;
    RETURN_IF_ERROR(
        kernels::CudaStatus(cudaHostGetDevicePointer(&address, pinned.get(), 0), kPinning));
    return Region{{pinned, address}, region.size, device};
  });
}

}  // namespace moeroute::memory
