// CUDA calls as statuses. Nothing here needs a driver until it is called for a GPU.
#pragma once

#include <absl/functional/function_ref.h>

#include <memory>
#include <string>
#include <string_view>

#include "kernels/cuda/driver.h"
#include "kernels/cuda/gpu.h"
#include "kernels/status.h"
#include "kernels/tensor.h"

namespace moeroute::kernels {

// `doing` starts the message, as in "allocating scratch memory".
absl::Status CudaStatus(cudaError_t error, std::string_view doing);
absl::Status CudaStatus(CUresult error, std::string_view doing);

// 0 without a driver.
int GpuCount();
// As nvidia-smi spells it: "GPU-" and 32 hexadecimal digits in five groups.
absl::StatusOr<std::string> GpuUuid(Device gpu);

// Refuses a GPU that the kernels cannot run on.
absl::StatusOr<GpuInfo> InfoOf(Device gpu);
// "cpu", or as in "sm_90".
std::string KindOf(Device device);
// Equal for two processes whose kernels run on this GPU side by side, rather than in turns: "mps"
// under MPS, and otherwise a name of this process alone.
std::string ContextName(Device gpu);
// False without a GPU.
bool UnderMps();

// Makes a GPU current on this thread, and lets the thread allocate and synchronise without
// breaking a graph capture elsewhere in the process. Does nothing for the CPU.
class DeviceScope {
 public:
  explicit DeviceScope(Device device);
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;
  ~DeviceScope();

  const absl::Status& status() const { return status_; }

 private:
  absl::Status status_;
  bool entered_ = false;
  CUcontext previous_context_ = nullptr;
  cudaStreamCaptureMode previous_mode_ = cudaStreamCaptureModeRelaxed;
};

// Runs `body`, which returns a Status or StatusOr, in a DeviceScope.
template <class Body>
auto OnDevice(Device device, Body body) -> decltype(body()) {
  const DeviceScope scope(device);
  RETURN_IF_ERROR(scope.status());
  return body();
}

// An urgent stream's blocks start ahead of those that its process's other streams have queued.
enum class Priority : uint8_t { kUsual, kUrgent };

// A stream that does not synchronise with the default one. Null for the CPU.
absl::StatusOr<std::shared_ptr<CUstream_st>> NewStream(Device device,
                                                       Priority priority = Priority::kUsual);
// Fails if `stream` is being captured into a graph; `what` is the thing that cannot be.
absl::Status RefuseCapture(Device device, Stream stream, std::string_view what);
// If `stream` is being captured, its graph and all copies of that hold what `object` gives. It is
// dropped on a thread of CUDA's, which must make no CUDA call.
absl::Status KeepInGraph(Device device, Stream stream,
                         absl::FunctionRef<std::shared_ptr<void>()> object);

// Waits for `stream`. Does nothing for the CPU.
absl::Status Synchronize(Device device, Stream stream);

}  // namespace moeroute::kernels
