#include "server/executor.h"

#include <absl/strings/escaping.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_join.h>
#include <absl/strings/strip.h>

#include <algorithm>

#include "kernels/cuda/runtime.h"
#include "kernels/engine/backend.h"
#include "kernels/engine/call.h"
#include "lane/server/step_kernels.h"

namespace moeroute::server {
namespace {

absl::StatusOr<Executor> OpenExecutor(std::string_view name) {
  std::string_view rest = name == "cpu" ? "cpu:0" : name;
  uint32_t index = 0;
  if (absl::ConsumePrefix(&rest, "cpu:") && absl::SimpleAtoi(rest, &index)) {
    return Executor{{}, absl::StrCat("cpu:", index), absl::StrCat("CPU-", index)};
  }
  for (int ordinal = 0; ordinal < kernels::GpuCount(); ++ordinal) {
    const Device gpu = Device::Cuda(ordinal);
    ASSIGN_OR_RETURN(std::string uuid, kernels::GpuUuid(gpu));
    if (name != gpu.ToString() && name != uuid) continue;
    RETURN_IF_ERROR(kernels::Backend::For(gpu).status());
    RETURN_IF_ERROR(kernels::OnDevice(
        gpu, [] { return kernels::CudaStatus(lane::LoadStepKernels(), "loading the kernels"); }));
    // An embedded server's route would otherwise wait for the end of its host's expert GEMM.
    ASSIGN_OR_RETURN(std::shared_ptr<CUstream_st> stream,
                     kernels::NewStream(gpu, kernels::Priority::kUrgent));
    ASSIGN_OR_RETURN(const kernels::GpuInfo info, kernels::InfoOf(gpu));
    return Executor{{gpu, info, std::move(stream)}, gpu.ToString(), std::move(uuid)};
  }
  return Invalid(
      "devices must each be cpu, cpu:N, or cuda:N or the UUID of one of the %d GPUs, got \"%s\"",
      kernels::GpuCount(), absl::CHexEscape(name));
}

}  // namespace

absl::Status Executor::Run(kernels::Operator& op, kernels::Plan* plan, CallOptions options) const {
  options.device = device;
  const std::shared_ptr<CUstream_st> borrowed = Borrow();
  options.stream = borrowed.get();
  absl::Status status =
      plan != nullptr ? plan->Run(op, options, /*wait=*/true).status() : kernels::Run(op, options);
  // Even after a failure: a kernel may be queued, and its buffers must outlast it.
  status.Update(kernels::Synchronize(device, stream.get()));
  return status;
}

absl::StatusOr<Executors> Executors::Open(std::vector<std::string> names, bool resident) {
  if (names.empty()) {
    for (int gpu = 0; gpu < kernels::GpuCount(); ++gpu)
      names.push_back(Device::Cuda(gpu).ToString());
  }
  if (names.empty()) names = {"cpu"};
  Executors executors;
  for (const std::string& name : names) {
    ASSIGN_OR_RETURN(Executor executor, OpenExecutor(name));
    if (executors.Named("", executor.uuid).ok()) {
      return Invalid("devices must each be listed once, got %s twice", executor.name);
    }
    executor.resident = resident && executor.device.is_cuda();
    executors.all_.push_back(std::move(executor));
  }
  if (resident && std::ranges::none_of(executors.all_, &Executor::resident))
    return Invalid("resident needs a GPU among the devices, got %s", absl::StrJoin(names, ", "));
  return executors;
}

absl::StatusOr<const Executor*> Executors::Named(std::string_view field,
                                                 std::string_view uuid) const {
  const auto found = std::ranges::find(all_, uuid, &Executor::uuid);
  if (found != all_.end()) return &*found;
  return absl::NotFoundError(absl::StrFormat(
      "%s must be one of the server's devices (%s), got \"%s\"", field,
      absl::StrJoin(all_, ", ", [](std::string* out, const Executor& one) { *out += one.uuid; }),
      absl::CHexEscape(uuid.substr(0, 60))));
}

absl::StatusOr<const Executor*> Executors::For(kernels::Operator& op,
                                               std::string_view asked_uuid) const {
  absl::StatusOr<const Executor*> asked =
      asked_uuid.empty() ? &all_.front() : Named("call.device_uuid", asked_uuid);
  const Device holder = kernels::DeviceOf(kernels::FieldsOf(op).GivenTensors(), Device::Cpu());
  if (!asked.ok() || !holder.is_cuda()) return asked;
  const auto found = std::ranges::find(all_, holder, &Executor::device);
  if (found != all_.end()) return &*found;
  return Invalid("tensors must be on one of the server's devices, got %s", holder.ToString());
}

}  // namespace moeroute::server
