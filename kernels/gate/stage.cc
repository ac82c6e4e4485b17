#include "kernels/gate/stage.h"

#include <algorithm>

#include "kernels/gate/product_cpu.h"
#include "kernels/gate/product_cuda.h"
#include "kernels/interruption.h"
#include "kernels/select/select_cpu.h"
#include "kernels/select/stage.h"

namespace moeroute::kernels {
namespace {

const KernelLoader kLoader(LoadGateKernels);

}  // namespace

absl::Status GateStage::RunOnCpu(Execution& run) const {
  const SelectStage* const select = FirstAs<SelectStage>(run.later);
  // A few rows at a time: all the logits could be far larger than the call's own tensors, and
  // could take minutes.
  constexpr int32_t kRowsAtOnce = 64;
  GateArgs part = args;
  SelectArgs selection;
  if (select != nullptr) {
    run.later = run.later.subspan(1);
    RETURN_IF_ERROR(select->MakeIdCopy(run));
    ASSIGN_OR_RETURN(part.logits,
                     run.Scratch<float>(std::min<size_t>(args.rows, kRowsAtOnce) * args.experts));
    selection = select->ArgsFor(run.lane, part.logits);
  }
  const int64_t row_bytes = args.states_stride * SizeOf(args.states.dtype);
  for (int32_t first = 0; first < args.rows; first += part.rows) {
    if (first > 0) RETURN_IF_ERROR(Interruption::Check());
    part.rows = std::min(args.rows - first, kRowsAtOnce);
    part.states.data = static_cast<const char*>(args.states.data) + first * row_bytes;
    if (select == nullptr) part.logits = args.logits + int64_t{first} * args.experts;
    GateOnCpu(part);
    if (select != nullptr) SelectOnCpu(selection, run.id_copy, first, first + part.rows);
  }
  return absl::OkStatus();
}

absl::Status GateStage::Launch(Execution& run) const {
  GateArgs now = args;
  now.only_if = run.lane.only_if;
  ASSIGN_OR_RETURN(run.logits, run.Scratch<float>(ScratchBytes(run.later) / sizeof(float)));
  if (run.logits != nullptr) now.logits = run.logits;
  return Launched(LaunchGate(now, run.queue));
}

size_t GateStage::ScratchBytes(Stages /*later*/) const {
  return args.logits == nullptr ? sizeof(float) * args.rows * args.experts : 0;
}

}  // namespace moeroute::kernels
