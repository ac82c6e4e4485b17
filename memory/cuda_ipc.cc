#include "memory/cuda_ipc.h"

#include <array>
#include <cstring>

#include "kernels/cuda/runtime.h"

namespace moeroute::memory {

using kernels::CudaStatus;
using kernels::OnDevice;

namespace {

struct Attributes {
  CudaAllocation allocation;
  int ordinal = -1;
  unsigned has_handle = 0;
};

absl::StatusOr<Attributes> AttributesOf(void* data) {
  Attributes found;
  std::array names = {CU_POINTER_ATTRIBUTE_BUFFER_ID, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
                      CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE};
  std::array<void*, 3> values = {&found.allocation.id, &found.ordinal, &found.has_handle};
  const auto address = reinterpret_cast<CUdeviceptr>(data);
  RETURN_IF_ERROR(CudaStatus(
      MOEROUTE_DRIVER(cuPointerGetAttributes)(names.size(), names.data(), values.data(), address),
      "inspecting GPU memory"));
  CUdeviceptr base = 0;
  RETURN_IF_ERROR(
      CudaStatus(MOEROUTE_DRIVER(cuMemGetAddressRange)(&base, &found.allocation.size, address),
                 "measuring GPU memory"));
  found.allocation.base = static_cast<char*>(data) - (address - base);
  return found;
}

}  // namespace

absl::StatusOr<CudaAllocation> FindIpcAllocation(const Tensor& tensor) {
  ASSIGN_OR_RETURN(const Attributes found,
                   OnDevice(tensor.device, [&] { return AttributesOf(tensor.data); }));
  if (found.has_handle == 0) return absl::FailedPreconditionError("the memory has no IPC handle");
  return found.allocation;
}

absl::StatusOr<std::string> ExportIpc(const CudaAllocation& allocation, Device gpu) {
  cudaIpcMemHandle_t handle = {};
  RETURN_IF_ERROR(OnDevice(gpu, [&] {
    return CudaStatus(cudaIpcGetMemHandle(&handle, allocation.base), "making an IPC handle");
  }));
  return std::string(handle.reserved, sizeof(handle.reserved));
}

absl::StatusOr<Region> ImportIpc(std::string_view handle, uint64_t size, Device gpu) {
  cudaIpcMemHandle_t parsed = {};
  if (handle.size() != sizeof(parsed.reserved)) {
    return Invalid("cuda_ipc_handle must have %d bytes, got %d", sizeof(parsed.reserved),
                   handle.size());
  }
  std::memcpy(parsed.reserved, handle.data(), handle.size());
  return OnDevice(gpu, [&]() -> absl::StatusOr<Region> {
    void* data = nullptr;
    const cudaError_t error = cudaIpcOpenMemHandle(&data, parsed, cudaIpcMemLazyEnablePeerAccess);
    if (error != cudaSuccess) {
      return Invalid(
          "cuda_ipc_handle must name live memory of another process in the server's PID namespace, "
          "got: %s",
          cudaGetErrorString(error));
    }
    const auto close = [gpu](void* mapped) {
      const kernels::DeviceScope scope(gpu);
      cudaIpcCloseMemHandle(mapped);
    };
    Region region = {{data, close}, size, gpu};
    ASSIGN_OR_RETURN(const Attributes found, AttributesOf(data));
    if (found.ordinal != gpu.cuda_ordinal) {
      return Invalid("device_uuid must name the GPU that holds the memory, got another");
    }
    if (size > found.allocation.size) {
      return Invalid("size_bytes must be at most the size of the allocation (%d), got %d",
                     found.allocation.size, size);
    }
    return region;
  });
}

}  // namespace moeroute::memory
