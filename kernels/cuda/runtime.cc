#include "kernels/cuda/runtime.h"

#include <absl/strings/escaping.h>

#include <random>

namespace moeroute::kernels {
namespace {

absl::Status Failure(bool out_of_memory, std::string_view doing, const char* reason) {
  return {out_of_memory ? absl::StatusCode::kResourceExhausted : absl::StatusCode::kInternal,
          absl::StrCat(doing, " failed: ", reason)};
}

absl::Status CheckExists(Device gpu) {
  if (gpu.is_cuda() && gpu.cuda_ordinal < GpuCount()) return absl::OkStatus();
  return Invalid("device must be one of this process's %d GPUs, got %s", GpuCount(),
                 gpu.ToString());
}

}  // namespace

absl::Status CudaStatus(cudaError_t error, std::string_view doing) {
  if (error == cudaSuccess) return absl::OkStatus();
  return Failure(error == cudaErrorMemoryAllocation, doing, cudaGetErrorString(error));
}

absl::Status CudaStatus(CUresult error, std::string_view doing) {
  if (error == CUDA_SUCCESS) return absl::OkStatus();
  const char* reason = nullptr;
  MOEROUTE_DRIVER(cuGetErrorString)(error, &reason);
  return Failure(error == CUDA_ERROR_OUT_OF_MEMORY, doing,
                 reason == nullptr ? "unknown error" : reason);
}

int GpuCount() {
  static const int kCount = [] {
    int count = 0;
    return cudaGetDeviceCount(&count) == cudaSuccess ? count : 0;
  }();
  return kCount;
}

absl::StatusOr<std::string> GpuUuid(Device gpu) {
  RETURN_IF_ERROR(CheckExists(gpu));
  CUuuid uuid = {};
  RETURN_IF_ERROR(CudaStatus(MOEROUTE_DRIVER(cuDeviceGetUuid)(&uuid, gpu.cuda_ordinal),
                             "reading a GPU's UUID"));
  std::string text = absl::BytesToHexString({uuid.bytes, sizeof(uuid.bytes)});
  for (const int dash : {20, 16, 12, 8}) text.insert(dash, "-");
  return "GPU-" + text;
}

absl::StatusOr<GpuInfo> InfoOf(Device gpu) {
  cudaDeviceProp properties = {};
  RETURN_IF_ERROR(CudaStatus(cudaGetDeviceProperties(&properties, gpu.cuda_ordinal),
                             "reading the GPU's properties"));
  if (properties.major < 8) {
    return Invalid("%s must have compute capability 8.0 or later, got %d.%d", gpu.ToString(),
                   properties.major, properties.minor);
  }
  return GpuInfo{.multiprocessors = properties.multiProcessorCount,
                 .max_shared_bytes = static_cast<int>(properties.sharedMemPerBlockOptin),
                 .has_clusters = properties.major >= 9,
                 .is_hopper = properties.major == 9};
}

std::string KindOf(Device device) {
  if (!device.is_cuda()) return "cpu";
  int major = 0;
  int minor = 0;
  cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device.cuda_ordinal);
  cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, device.cuda_ordinal);
  return absl::StrCat("sm_", major, minor);
}

std::string ContextName(Device gpu) {
  int mps = 0;
  cudaDeviceGetAttribute(&mps, cudaDevAttrMpsEnabled, gpu.cuda_ordinal);
  if (mps != 0) return "mps";
  // Not the process id, which containers repeat.
  static const uint64_t kName = [] {
    std::random_device random;
    return uint64_t{random()} << 32 | random();
  }();
  return absl::StrCat("process-", kName);
}

bool UnderMps() { return GpuCount() > 0 && ContextName(Device::Cuda(0)) == "mps"; }

DeviceScope::DeviceScope(Device device) {
  if (!device.is_cuda()) return;
  status_ = CheckExists(device);
  if (!status_.ok()) return;
  entered_ = true;
  // Not cudaGetDevice(): going back to "device 0" would create a context there.
  MOEROUTE_DRIVER(cuCtxGetCurrent)(&previous_context_);
  cudaThreadExchangeStreamCaptureMode(&previous_mode_);
  status_ = CudaStatus(cudaSetDevice(device.cuda_ordinal), "choosing the GPU");
}

DeviceScope::~DeviceScope() {
  if (!entered_) return;
  cudaThreadExchangeStreamCaptureMode(&previous_mode_);
  if (previous_context_ != nullptr) MOEROUTE_DRIVER(cuCtxSetCurrent)(previous_context_);
}

absl::StatusOr<std::shared_ptr<CUstream_st>> NewStream(Device device, Priority priority) {
  if (!device.is_cuda()) return nullptr;
  const int number = priority == Priority::kUrgent ? -100 : 0;  // CUDA clamps it.
  Stream stream = nullptr;
  RETURN_IF_ERROR(OnDevice(device, [&] {
    return CudaStatus(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, number),
                      "creating a stream");
  }));
  return std::shared_ptr<CUstream_st>(stream, [device](Stream done) {
    const DeviceScope scope(device);
    cudaStreamDestroy(done);
  });
}

absl::Status RefuseCapture(Device device, Stream stream, std::string_view what) {
  if (!device.is_cuda()) return absl::OkStatus();
  return OnDevice(device, [&] {
    cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
    RETURN_IF_ERROR(CudaStatus(cudaStreamIsCapturing(stream, &capture), "querying the stream"));
    if (capture == cudaStreamCaptureStatusNone) return absl::OkStatus();
    return absl::FailedPreconditionError(
        absl::StrCat(what, " cannot be captured into a CUDA graph"));
  });
}

absl::Status KeepInGraph(Device device, Stream stream,
                         absl::FunctionRef<std::shared_ptr<void>()> object) {
  if (!device.is_cuda()) return absl::OkStatus();
  const DeviceScope scope(device);
  constexpr std::string_view kDoing = "giving a graph its memory";
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  cudaGraph_t graph = nullptr;
  RETURN_IF_ERROR(CudaStatus(cudaStreamGetCaptureInfo(stream, &status, nullptr, &graph), kDoing));
  if (status != cudaStreamCaptureStatusActive) return absl::OkStatus();
  using Kept = std::shared_ptr<void>;
  cudaUserObject_t kept = nullptr;
  RETURN_IF_ERROR(
      CudaStatus(cudaUserObjectCreate(
                     &kept, new Kept(object()), [](void* held) { delete static_cast<Kept*>(held); },
                     1, cudaUserObjectNoDestructorSync),
                 kDoing));
  return CudaStatus(cudaGraphRetainUserObject(graph, kept, 1, cudaGraphUserObjectMove), kDoing);
}

absl::Status Synchronize(Device device, Stream stream) {
  if (!device.is_cuda()) return absl::OkStatus();
  return OnDevice(device,
                  [&] { return CudaStatus(cudaStreamSynchronize(stream), "waiting for the GPU"); });
}

}  // namespace moeroute::kernels
