#include "kernels/engine/cuda_backend.h"

#include <algorithm>

#include "kernels/cuda/runtime.h"
#include "kernels/engine/call.h"
#include "kernels/engine/scratch.h"
#include "kernels/engine/tensor_memory.h"

namespace moeroute::kernels {
namespace {

constexpr size_t Aligned(size_t bytes) { return CeilDiv<size_t>(bytes, 256) * 256; }

class CudaBackend : public Backend {
 public:
  explicit CudaBackend(Device device) : device_(device) {}

  absl::Status Open() {
    ASSIGN_OR_RETURN(gpu_, InfoOf(device_));
    for (const KernelLoader* each = KernelLoader::first; each != nullptr; each = each->next)
      RETURN_IF_ERROR(CudaStatus(each->load(gpu_), "loading the kernels"));
    return scratch_.Open(device_);
  }

  absl::Status Run(Operator& op, const RunOptions& options) override {
    Stream stream = options.stream;
    ASSIGN_OR_RETURN(const Pipeline pipeline, PipelineOf(op, options.edit));
    if (!std::ranges::all_of(pipeline.stages(), &Stage::HasKernel)) return RunOnHost(op, options);
    const FieldList tensors = FieldsOf(op).GivenTensors();
    const auto* on_host = std::ranges::find_if(tensors, NeedsStaging);
    if (on_host == tensors.end()) return Launch(pipeline, options);
    return OnDevice(device_, [&] {
      RETURN_IF_ERROR(RefuseCapture(
          device_, stream, absl::StrCat("a call with ", on_host->name, " in host memory")));
      // Wait even after a failure: queued copies still use the caller's memory.
      absl::Status status = LaunchStaged(op, options);
      status.Update(Synchronize(device_, stream));
      return status;
    });
  }

  absl::Status Launch(const Pipeline& pipeline, const RunOptions& options) override {
    const DeviceScope scope(device_);
    RETURN_IF_ERROR(scope.status());
    // The stages' scratch is one block, which a fused kernel may not need at all.
    std::shared_ptr<void> block;
    size_t used = 0;
    const auto allocate = [&](size_t bytes) -> absl::StatusOr<void*> {
      if (block == nullptr) {
        ASSIGN_OR_RETURN(block, Borrow(ScratchBytes(pipeline.stages()), options));
      }
      return static_cast<char*>(block.get()) + std::exchange(used, used + Aligned(bytes));
    };
    return pipeline.Run(&Stage::Launch, {allocate, options.lane, {gpu_, options.stream}});
  }

  absl::StatusOr<Tensor> Upload(const Tensor& from) override {
    ASSIGN_OR_RETURN(const std::shared_ptr<CUstream_st> stream, NewStream(device_));
    return Clone(from, device_, stream.get());
  }

 private:
  static bool NeedsStaging(const Field& field) {
    return !field.tensor().device.is_cuda() && field.tensor().size() > 0;
  }

  static size_t ScratchBytes(Stages stages) {
    size_t bytes = 0;
    for (size_t i = 0; i < stages.size(); ++i)
      bytes += Aligned(stages[i]->ScratchBytes(stages.subspan(i + 1)));
    return bytes;
  }

  absl::StatusOr<std::shared_ptr<void>> Borrow(size_t bytes, const RunOptions& options) {
    return options.lend ? (*options.lend)(bytes) : scratch_.Take(bytes, options.stream);
  }

  // Runs on GPU copies of the tensors that are in host memory.
  absl::Status LaunchStaged(Operator op, const RunOptions& options) {
    Stream stream = options.stream;
    FieldList staged = FieldsOf(op).GivenTensors();
    staged.erase(std::remove_if(staged.begin(), staged.end(), std::not_fn(NeedsStaging)),
                 staged.end());
    size_t bytes = 0;
    for (const Field& field : staged) bytes += SlotBytes(field.tensor());
    ASSIGN_OR_RETURN(const std::shared_ptr<void> memory, Borrow(bytes, options));
    // An operator may leave part of an output, which must not show what an earlier call left here.
    RETURN_IF_ERROR(CudaStatus(cudaMemsetAsync(memory.get(), 0, bytes, stream), "clearing memory"));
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
    ASSIGN_OR_RETURN(const Pipeline pipeline, PipelineOf(op, options.edit));
    RETURN_IF_ERROR(Launch(pipeline, options));
    for (const auto& [copy, host] : outputs) RETURN_IF_ERROR(Copy(copy, host, stream));
    return absl::OkStatus();
  }

  // Runs on the CPU, with host copies of the tensors that are on the GPU.
  absl::Status RunOnHost(Operator op, const RunOptions& options) {
    Stream stream = options.stream;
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
    absl::Status status = cpu->Run(op, options);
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
