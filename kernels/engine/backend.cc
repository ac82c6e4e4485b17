#include "kernels/engine/backend.h"

#include <absl/cleanup/cleanup.h>
#include <absl/container/fixed_array.h>
#include <xmmintrin.h>

#include <algorithm>

#include "kernels/balanced/cycle.h"
#include "kernels/engine/call.h"
#include "kernels/engine/cuda_backend.h"
#include "kernels/engine/tensor_memory.h"
#include "kernels/gate/product_cpu.h"
#include "kernels/group/group_cpu.h"
#include "kernels/rebalance/planner.h"
#include "kernels/select/select_cpu.h"
#include "kernels/spread/spread_cpu.h"

namespace moeroute::kernels {
namespace {

// A few rows at a time, since all the logits could be far larger than the call's own tensors.
void SelectBehindGate(Pipeline& pipeline, int32_t* id_copy) {
  constexpr int32_t kRowsAtOnce = 64;
  GateArgs& gate = *pipeline.gate;
  const int32_t rows = gate.rows;
  const char* const states = static_cast<const char*>(gate.states.data);
  absl::FixedArray<float, 1024> logits(std::min<size_t>(rows, kRowsAtOnce) * gate.experts);
  pipeline.KeepLogitsIn(logits.data());
  for (int32_t first = 0; first < rows; first += gate.rows) {
    gate.rows = std::min(rows - first, kRowsAtOnce);
    gate.states.data = states + first * gate.states_stride * SizeOf(gate.states.dtype);
    GateOnCpu(gate);
    SelectOnCpu(*pipeline.select, id_copy, first, first + gate.rows);
  }
}

class CpuBackend : public Backend {
 public:
  absl::Status Run(Operator& op, Stream stream) override {
    ASSIGN_OR_RETURN(const Pipeline pipeline, PipelineOf(op));
    return Launch(pipeline, stream);
  }

  absl::Status Launch(Pipeline pipeline, Stream /*stream*/) override {
    absl::FixedArray<int32_t, 1024> id_copy(pipeline.CopiedIds());
    // The caller may be flushing subnormals or rounding another way, which would change the bits.
    const absl::Cleanup restore = [callers_mode = _mm_getcsr()] { _mm_setcsr(callers_mode); };
    _mm_setcsr(_MM_MASK_MASK);
    if (pipeline.rebalance != nullptr) return RebalanceOnCpu(*pipeline.rebalance);
    int32_t* const ids = pipeline.GroupFrom(id_copy.data());
    if (pipeline.PrivateLogits() > 0) {
      SelectBehindGate(pipeline, ids);
    } else {
      if (pipeline.gate) GateOnCpu(*pipeline.gate);
      if (pipeline.select) SelectOnCpu(*pipeline.select, ids, 0, pipeline.select->rows);
    }
    if (pipeline.spread) SpreadOnCpu(*pipeline.spread);
    for (const GroupArgs& stage : pipeline.groups) GroupOnCpu(stage);
    return absl::OkStatus();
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

absl::Status Backend::RunIn(ScratchLender lend, PipelineEdit edit, Operator& op, Stream stream) {
  ASSIGN_OR_RETURN(Pipeline pipeline, PipelineOf(op));
  if (edit != nullptr) edit(pipeline);
  return LaunchIn(lend, pipeline, stream);
}

absl::StatusOr<Pipeline> Backend::PipelineOf(const Operator& op) {
  Pipeline pipeline;
  std::visit([&](const auto& call) { Lower(call, pipeline); }, op);
  if (!pipeline.select || pipeline.select->source != Source::kBalanced) return pipeline;
  const int32_t experts = pipeline.select->experts;
  const std::lock_guard lock(mutex_);
  Tensor& shuffle = shuffles_[experts];
  if (!shuffle.given()) {
    const std::vector<int32_t> order = ShuffledExperts(experts);
    ASSIGN_OR_RETURN(shuffle, Upload(Tensor::Vector(DType::kInt32, experts, order.data())));
  }
  pipeline.select->shuffle = shuffle.as<int32_t>();
  return pipeline;
}

absl::Status Run(Operator& op, const CallOptions& options, std::optional<ScratchLender> lend,
                 PipelineEdit edit) {
  ASSIGN_OR_RETURN(const Device device, PrepareCall(op, options));
  ASSIGN_OR_RETURN(Backend* const backend, Backend::For(device));
  return lend ? backend->RunIn(*lend, edit, op, options.stream) : backend->Run(op, options.stream);
}

}  // namespace moeroute::kernels
