// What an operator comes down to: a list of stages. A stage knows how to run on each back end, so a
// new one needs no edit to the engine or to the lanes.
#pragma once

#include <absl/container/inlined_vector.h>
#include <absl/functional/function_ref.h>

#include <memory>
#include <span>
#include <utility>

#include "kernels/cuda/runtime.h"
#include "kernels/element.h"
#include "kernels/tensor.h"

namespace moeroute::kernels {

class Stage;
using Stages = std::span<const std::shared_ptr<Stage>>;

// What a lane changes from one run of a pipeline to the next. The pointers are the device's.
struct LaneControls {
  const int32_t* only_if = nullptr;    // On a GPU, every kernel does nothing if this word is 0.
  const int32_t* live_rows = nullptr;  // In place of the call's.
  const RowState* row_states = nullptr;
};

// One run of a pipeline.
struct Execution {
  // Temporary memory on the device, until the run ends. On a GPU a stage may take ScratchBytes(),
  // in one piece.
  template <class T>
  absl::StatusOr<T*> Scratch(size_t count) const {
    if (count == 0) return nullptr;
    ASSIGN_OR_RETURN(void* const data, allocate(count * sizeof(T)));
    return static_cast<T*>(data);
  }

  absl::FunctionRef<absl::StatusOr<void*>(size_t bytes)> allocate;
  LaneControls lane;
  Queue queue;
  Stages later;  // A stage that runs the first of these with itself drops them.
  // What stages pass on, out of the reach of a client that shares the call's own tensors.
  float* logits = nullptr;
  int32_t* id_copy = nullptr;
};

class Stage {
 public:
  virtual ~Stage() = default;

  virtual absl::Status RunOnCpu(Execution& run) const = 0;
  virtual absl::Status Launch(Execution& /*run*/) const {
    return absl::UnimplementedError("this stage has no kernel");
  }
  // If not, a call on a GPU runs on host copies of its tensors.
  virtual bool HasKernel() const { return true; }
  virtual size_t ScratchBytes(Stages /*later*/) const { return 0; }
  virtual bool ReadsIdCopy() const { return false; }
};

// The first of `stages`, if that is an S.
template <class S>
S* FirstAs(Stages stages) {
  return stages.empty() ? nullptr : dynamic_cast<S*>(stages.front().get());
}

// Copies share the stages, which do not change once the operator has been lowered.
class Pipeline {
 public:
  template <class S, class... Args>
  S& Add(Args&&... args) {
    return static_cast<S&>(*stages_.emplace_back(std::make_shared<S>(std::forward<Args>(args)...)));
  }
  // The first S, or null.
  template <class S>
  S* Find() const {
    for (Stages rest = stages_; !rest.empty(); rest = rest.subspan(1)) {
      if (S* const found = FirstAs<S>(rest)) return found;
    }
    return nullptr;
  }
  Stages stages() const { return stages_; }
  // `method` is RunOnCpu or Launch.
  absl::Status Run(absl::Status (Stage::*method)(Execution&) const, Execution run) const;

 private:
  absl::InlinedVector<std::shared_ptr<Stage>, 4> stages_;
};

// A GPU's back end loads every kernel at its start, since loading one later can stall every stream.
// So each stage has one of these at namespace scope.
struct KernelLoader {
  using Load = cudaError_t (*)(const GpuInfo& gpu);

  explicit KernelLoader(Load load) noexcept : load(load), next(std::exchange(first, this)) {}

  static const KernelLoader* first;
  Load load;
  const KernelLoader* next;
};

inline absl::Status Launched(cudaError_t error) { return CudaStatus(error, "launching a kernel"); }

inline Floats FloatsOf(const Tensor& tensor) {
  return tensor.given() ? Floats{tensor.data, tensor.dtype} : Floats{};
}

inline Integers IntegersOf(const Tensor& tensor) { return {tensor.data, tensor.dtype}; }

// For sizes that Validate() has bounded.
inline int32_t Narrow(int64_t size) { return static_cast<int32_t>(size); }

}  // namespace moeroute::kernels
