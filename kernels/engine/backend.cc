#include "kernels/engine/backend.h"

#include <absl/cleanup/cleanup.h>

#include <xmmintrin.h>

#include <memory_resource>

#include <algorithm>

#include "kernels/balanced/cycle.h"
#include "kernels/engine/admission.h"
#include "kernels/engine/call.h"
#include "kernels/engine/cuda_backend.h"
#include "kernels/engine/tensor_memory.h"
#include "kernels/select/stage.h"

namespace moeroute::kernels {
namespace {

class CpuBackend : public Backend {
 public:
  absl::Status Run(Operator& op, const RunOptions& options) override {
    ASSIGN_OR_RETURN(const Pipeline pipeline, PipelineOf(op, options.edit));
    return Launch(pipeline, options);
  }

  absl::Status Launch(const Pipeline& pipeline, const RunOptions& options) override {
    // The caller may be flushing subnormals or rounding another way, which would change the bits.
    const absl::Cleanup restore = [callers_mode = _mm_getcsr()] { _mm_setcsr(callers_mode); };
    _mm_setcsr(_MM_MASK_MASK);
    std::array<std::byte, 16'384> on_stack;
    std::pmr::monotonic_buffer_resource scratch(on_stack.data(), on_stack.size());
    std::vector<std::shared_ptr<void>> admitted;
    const auto allocate = [&](size_t bytes) -> absl::StatusOr<void*> {
      if (bytes > on_stack.size()) {
        ASSIGN_OR_RETURN(admitted.emplace_back(), Admission::Ask(bytes));
      }
      return scratch.allocate(bytes);
    };
    try {
      return pipeline.Run(&Stage::RunOnCpu, {allocate, options.lane});
    } catch (const std::bad_alloc&) {
      return absl::ResourceExhaustedError("there is no memory for this call's scratch");
    }
  }

  absl::StatusOr<Tensor> Upload(const Tensor& from) override {
    return Clone(from, Device::Cpu(), nullptr);
  }
};

Backend*& Cpu() {
  static Backend* backend = new CpuBackend;
  return backend;
}

}  // namespace

absl::StatusOr<Backend*> Backend::For(Device device) {
  return device.is_cuda() ? CudaBackendFor(device) : Cpu();
}

void Backend::ReplaceCpu(Backend* backend) { Cpu() = backend; }

absl::StatusOr<Pipeline> Backend::PipelineOf(const Operator& op, PipelineEdit edit) {
  Pipeline pipeline;
  std::visit([&](const auto& call) { Lower(call, pipeline); }, op);
  if (edit != nullptr) edit(pipeline);
  SelectStage* const select = pipeline.Find<SelectStage>();
  if (select == nullptr || select->args.mode != SelectMode::kBalanced) return pipeline;

  const int32_t experts = select->args.experts;
  const std::lock_guard lock(mutex_);
  Tensor& shuffle = shuffles_[experts];
  if (!shuffle.given()) {
    const std::vector<int32_t> order = ShuffledExperts(experts);
    ASSIGN_OR_RETURN(shuffle, Upload(Tensor::Vector(DType::kInt32, experts, order.data())));
  }
  select->args.shuffle = shuffle.as<int32_t>();
  return pipeline;
}

absl::Status Run(Operator& op, const CallOptions& options, std::optional<ScratchLender> lend,
                 PipelineEdit edit) {
  ASSIGN_OR_RETURN(const Device device, PrepareCall(op, options));
  ASSIGN_OR_RETURN(Backend* const backend, Backend::For(device));
  return backend->Run(op, {options.stream, lend, edit});
}

}  // namespace moeroute::kernels
