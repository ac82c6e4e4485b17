#include "memory/cuda_vmm.h"

#include <absl/cleanup/cleanup.h>
#include <fcntl.h>

#include "kernels/cuda/runtime.h"

namespace moeroute::memory {

using kernels::CudaStatus;
using kernels::OnDevice;

namespace {

constexpr CUmemAllocationHandleType kByDescriptor = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
constexpr std::string_view kCreating = "creating shareable GPU memory";

CUmemLocation LocationOf(Device gpu) { return {CU_MEM_LOCATION_TYPE_DEVICE, gpu.cuda_ordinal}; }

// The mapping keeps the memory alive without the handle.
absl::StatusOr<Region> Map(CUmemGenericAllocationHandle handle, uint64_t size, Device gpu) {
  CUdeviceptr address = 0;
  RETURN_IF_ERROR(CudaStatus(MOEROUTE_DRIVER(cuMemAddressReserve)(&address, size, 0, 0, 0),
                             "reserving GPU addresses"));
  const CUresult mapped = MOEROUTE_DRIVER(cuMemMap)(address, size, 0, handle, 0);
  const auto unmap = [=](void* /*data*/) {
    const kernels::DeviceScope scope(gpu);
    if (mapped == CUDA_SUCCESS) MOEROUTE_DRIVER(cuMemUnmap)(address, size);
    MOEROUTE_DRIVER(cuMemAddressFree)(address, size);
  };
  // NOLINTNEXTLINE(performance-no-int-to-ptr): the driver's addresses are integers.
  Region region = {{reinterpret_cast<void*>(address), unmap}, size, gpu};
  RETURN_IF_ERROR(CudaStatus(mapped, "mapping GPU memory"));
  const CUmemAccessDesc access = {LocationOf(gpu), CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  RETURN_IF_ERROR(CudaStatus(MOEROUTE_DRIVER(cuMemSetAccess)(address, size, &access, 1),
                             "opening GPU memory for access"));
  return region;
}

}  // namespace

absl::StatusOr<Shareable> CreateVmm(uint64_t size, Device gpu) {
  return OnDevice(gpu, [&]() -> absl::StatusOr<Shareable> {
    const CUmemAllocationProp properties = {.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                            .requestedHandleTypes = kByDescriptor,
                                            .location = LocationOf(gpu)};
    size_t unit = 0;
    RETURN_IF_ERROR(CudaStatus(MOEROUTE_DRIVER(cuMemGetAllocationGranularity)(
                                   &unit, &properties, CU_MEM_ALLOC_GRANULARITY_MINIMUM),
                               kCreating));
    size = (size + unit - 1) / unit * unit;
    CUmemGenericAllocationHandle handle = 0;
    RETURN_IF_ERROR(
        CudaStatus(MOEROUTE_DRIVER(cuMemCreate)(&handle, size, &properties, 0), kCreating));
    const absl::Cleanup release = [handle] { MOEROUTE_DRIVER(cuMemRelease)(handle); };
    int fd = -1;
    RETURN_IF_ERROR(CudaStatus(
        MOEROUTE_DRIVER(cuMemExportToShareableHandle)(&fd, handle, kByDescriptor, 0), kCreating));
    Descriptor descriptor(fd);
    fcntl(fd, F_SETFD, FD_CLOEXEC);
    ASSIGN_OR_RETURN(Region region, Map(handle, size, gpu));
    return Shareable{std::move(region), std::move(descriptor)};
  });
}

absl::StatusOr<Region> ImportVmm(const Descriptor& descriptor, uint64_t size, Device gpu,
                                 bool on_peer) {
  return OnDevice(gpu, [&]() -> absl::StatusOr<Region> {
    CUmemGenericAllocationHandle handle = 0;
    // NOLINTNEXTLINE(performance-no-int-to-ptr): the driver takes the descriptor as a pointer.
    void* fd = reinterpret_cast<void*>(intptr_t{descriptor.get()});
    const absl::Status imported =
        CudaStatus(MOEROUTE_DRIVER(cuMemImportFromShareableHandle)(&handle, fd, kByDescriptor),
                   "importing it");
    if (!imported.ok()) {
      return Invalid("descriptor_id must name CUDA VMM memory, but %s", imported.message());
    }
    const absl::Cleanup release = [handle] { MOEROUTE_DRIVER(cuMemRelease)(handle); };
    CUmemAllocationProp properties = {};
    RETURN_IF_ERROR(
        CudaStatus(MOEROUTE_DRIVER(cuMemGetAllocationPropertiesFromHandle)(&properties, handle),
                   "inspecting GPU memory"));
    if (properties.location.type != CU_MEM_LOCATION_TYPE_DEVICE ||
        (!on_peer && properties.location.id != gpu.cuda_ordinal)) {
      return Invalid("device_uuid must name the GPU that holds the memory, got another");
    }
    absl::StatusOr<Region> region = Map(handle, size, gpu);
    if (region.ok()) return region;
    if (on_peer) {
      return Invalid("device_uuid must name a GPU that reaches the memory, but %s",
                     region.status().message());
    }
    return Invalid("size_bytes must be the size of the allocation, got %d, for which %s", size,
                   region.status().message());
  });
}

}  // namespace moeroute::memory
