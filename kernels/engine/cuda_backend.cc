#include "kernels/engine/cuda_backend.h"

#include <algorithm>

#include "kernels/cuda/runtime.h"
#include "kernels/engine/call.h"
#include "kernels/engine/scratch.h"
#include "kernels/engine/tensor_memory.h"
#include "kernels/gate/product_cuda.h"
#include "kernels/group/group_cuda.h"
#include "kernels/route/fused_cuda.h"
#include "kernels/select/select_cuda.h"
#include "kernels/select/unusual_cuda.h"
#include "kernels/spread/spread_cuda.h"

namespace moeroute::kernels {
namespace {

constexpr std::string_view kLaunching = "launching a kernel";

class CudaBackend : public Backend {
 public:
  explicit CudaBackend(Device device) : device_(device) {}

  absl::Status Open() {
    ASSIGN_OR_RETURN(gpu_, InfoOf(device_));
    for (const auto load : {LoadGateKernels, LoadSelectKernels, LoadUnusualKernel,
                            LoadSpreadKernels, LoadGroupKernels, LoadFusedKernels}) {
      RETURN_IF_ERROR(CudaStatus(load(gpu_), "loading the kernels"));
    }
    return scratch_.Open(device_.cuda_ordinal);
  }

  absl::Status Run(Operator& op, Stream stream) override {
    return RunIn([&](size_t bytes) { return scratch_.Take(bytes, stream); }, nullptr, op, stream);
  }

  absl::Status RunIn(ScratchLender lend, PipelineEdit edit, Operator& op, Stream stream) override {
    if (std::holds_alternative<Rebalance>(op)) return RunOnHost(op, stream);
    const FieldList tensors = FieldsOf(op).GivenTensors();
    const auto* on_host = std::ranges::find_if(tensors, NeedsStaging);
    return OnDevice(device_, [&] {
      if (on_host == tensors.end()) return LaunchCall(lend, edit, op, stream);
      RETURN_IF_ERROR(RefuseCapture(
          device_, stream, absl::StrCat("a call with ", on_host->name, " in host memory")));
      // Wait even after a failure: queued copies still use the caller's memory.
      absl::Status status = LaunchStaged(lend, edit, op, stream);
      status.Update(Synchronize(device_, stream));
      return status;
    });
  }

  absl::Status Launch(Pipeline pipeline, Stream stream) override {
    return LaunchIn([&](size_t bytes) { return scratch_.Take(bytes, stream); }, pipeline, stream);
  }

  absl::Status LaunchIn(ScratchLender lend, const Pipeline& pipeline, Stream stream) override {
    return OnDevice(device_, [&] { return LaunchStages(pipeline, stream, lend); });
  }

  absl::StatusOr<Tensor> Upload(const Tensor& from) override {
    ASSIGN_OR_RETURN(const std::shared_ptr<CUstream_st> stream, NewStream(device_));
    return Clone(from, device_, stream.get());
  }

 private:
  static bool NeedsStaging(const Field& field) {
    return !field.tensor().device.is_cuda() && field.tensor().size() > 0;
  }

  absl::Status LaunchCall(ScratchLender lend, PipelineEdit edit, const Operator& op,
                          Stream stream) {
    ASSIGN_OR_RETURN(Pipeline pipeline, PipelineOf(op));
    if (edit != nullptr) edit(pipeline);
    return LaunchStages(pipeline, stream, lend);
  }

  // The ids' copy comes first in it, then the logits, and then what each later stage needs.
  struct ScratchLayout {
    explicit ScratchLayout(const Pipeline& pipeline)
        : logits(CeilDiv<size_t>(pipeline.CopiedIds(), 64) * 256),
          groups(logits + CeilDiv<size_t>(pipeline.PrivateLogits(), 64) * 256),
          bytes(groups + (pipeline.spread ? SpreadScratchBytes(*pipeline.spread) : 0)) {
      for (const GroupArgs& stage : pipeline.groups)
        bytes = std::max(bytes, groups + GroupScratchBytes(stage));
    }

    size_t logits;
    size_t groups;
    size_t bytes;
  };

  absl::Status LaunchStages(Pipeline pipeline, Stream stream, ScratchLender lend) {
    const Queue queue = {gpu_, stream};
    const ScratchLayout layout(pipeline);
    std::shared_ptr<void> scratch;
    if (pipeline.PrivateLogits() > 0) {
      ASSIGN_OR_RETURN(scratch, lend(layout.bytes));
      pipeline.KeepLogitsIn(
          reinterpret_cast<float*>(static_cast<char*>(scratch.get()) + layout.logits));
    }
    if (pipeline.gate) RETURN_IF_ERROR(CudaStatus(LaunchGate(*pipeline.gate, queue), kLaunching));
    if (pipeline.CopiedIds() > 0 && pipeline.MayFuse()) {
      const std::optional<cudaError_t> fused =
          TryLaunchFused(*pipeline.select, pipeline.groups, queue);
      if (fused) return CudaStatus(*fused, kLaunching);
    }
    if (scratch == nullptr && layout.bytes > 0) {
      ASSIGN_OR_RETURN(scratch, lend(layout.bytes));
    }
    if (pipeline.select) {
      int32_t* id_copy = pipeline.GroupFrom(static_cast<int32_t*>(scratch.get()));
      const auto launch = IsUnusual(*pipeline.select) ? LaunchUnusual : LaunchSelect;
      RETURN_IF_ERROR(CudaStatus(launch(*pipeline.select, id_copy, queue), kLaunching));
    }
    char* const room = static_cast<char*>(scratch.get()) + layout.groups;
    if (pipeline.spread)
      RETURN_IF_ERROR(CudaStatus(LaunchSpread(*pipeline.spread, room, queue), kLaunching));
    for (const GroupArgs& stage : pipeline.groups)
      RETURN_IF_ERROR(CudaStatus(LaunchGroup(stage, room, queue), kLaunching));
    return absl::OkStatus();
  }

  // Runs on GPU copies of the tensors that are in host memory.
  absl::Status LaunchStaged(ScratchLender lend, PipelineEdit edit, Operator op, Stream stream) {
    FieldList staged = FieldsOf(op).GivenTensors();
    staged.erase(std::remove_if(staged.begin(), staged.end(), std::not_fn(NeedsStaging)),
                 staged.end());
    size_t bytes = 0;
    for (const Field& field : staged) bytes += SlotBytes(field.tensor());
    ASSIGN_OR_RETURN(const std::shared_ptr<void> memory, lend(bytes));
    auto* next = static_cast<char*>(memory.get());
    std::vector<std::pair<Tensor, Tensor>> outputs;
    for (const Field& field : staged) {
      const Tensor host = std::exchange(field.tensor(), DenseAt(field.tensor(), next, device_));
      next += SlotBytes(host);
      if (field.role == Role::kOutput) {
        outputs.emplace_back(field.tensor(), host);
      } else {
        RETURN_IF_ERROR(Copy(host, field.tensor(), stream));
      }
    }
    RETURN_IF_ERROR(LaunchCall(lend, edit, op, stream));
    for (const auto& [copy, host] : outputs) RETURN_IF_ERROR(Copy(copy, host, stream));
    return absl::OkStatus();
  }

  // Runs on the CPU, with host copies of the tensors that are on the GPU.
  absl::Status RunOnHost(Operator op, Stream stream) {
    RETURN_IF_ERROR(RefuseCapture(device_, stream, NameOfOperator(op)));
    std::vector<std::pair<Tensor, Tensor>> outputs;
    for (const Field& field : FieldsOf(op).GivenTensors()) {
      const Tensor given = field.tensor();
      if (!given.device.is_cuda()) continue;
      const bool is_output = field.role == Role::kOutput;
      ASSIGN_OR_RETURN(field.tensor(), is_output ? Allocate(given, Device::Cpu())
                                                 : Clone(given, Device::Cpu(), stream));
      if (is_output) outputs.emplace_back(field.tensor(), given);
    }
    ASSIGN_OR_RETURN(Backend* const cpu, For(Device::Cpu()));
    absl::Status status = cpu->Run(op, stream);
    for (const auto& [copy, given] : outputs) {
      if (status.ok()) status = Copy(copy, given, stream);
    }
    status.Update(Synchronize(device_, stream));
    return status;
  }

  Device device_;
  GpuInfo gpu_;
  ScratchPool scratch_;
};

}  // namespace

absl::StatusOr<Backend*> CudaBackendFor(Device gpu) {
  static std::mutex mutex;
  static auto& backends = *new absl::flat_hash_map<int, std::unique_ptr<CudaBackend>>;
  const std::lock_guard lock(mutex);
  if (!backends.contains(gpu.cuda_ordinal)) {
    auto backend = std::make_unique<CudaBackend>(gpu);
    RETURN_IF_ERROR(OnDevice(gpu, [&] { return backend->Open(); }));
    backends[gpu.cuda_ordinal] = std::move(backend);
  }
  return backends[gpu.cuda_ordinal].get();
}

}  // namespace moeroute::kernels
