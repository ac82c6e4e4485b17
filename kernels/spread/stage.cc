#include "kernels/spread/stage.h"

#include "kernels/spread/spread_cpu.h"
#include "kernels/spread/spread_cuda.h"

namespace moeroute::kernels {
namespace {

const KernelLoader kLoader(LoadSpreadKernels);

SpreadArgs ArgsFor(SpreadArgs args, const Execution& run) {
  args.only_if = run.lane.only_if;
  args.id_copy = run.id_copy;
  return args;
}

}  // namespace

absl::Status SpreadStage::RunOnCpu(Execution& run) const {
  SpreadOnCpu(ArgsFor(args, run));
  return absl::OkStatus();
}

absl::Status SpreadStage::Launch(Execution& run) const {
  ASSIGN_OR_RETURN(char* const scratch, run.Scratch<char>(SpreadScratchBytes(args)));
  return Launched(LaunchSpread(ArgsFor(args, run), scratch, run.queue));
}

size_t SpreadStage::ScratchBytes(Stages /*later*/) const { return SpreadScratchBytes(args); }

}  // namespace moeroute::kernels
