#include "kernels/rows/stage.h"

#include <array>

#include "kernels/rows/rows_cpu.h"
#include "kernels/rows/rows_cuda.h"

namespace moeroute::kernels {
namespace {

const std::array kLoaders = {KernelLoader(LoadScatterKernels), KernelLoader(LoadSumKernels)};

}  // namespace

absl::Status ScatterStage::RunOnCpu(Execution& /*run*/) const {
  ScatterOnCpu(args);
  return absl::OkStatus();
}

absl::Status ScatterStage::Launch(Execution& run) const {
  return Launched(LaunchScatter(args, run.queue));
}

absl::Status SumStage::RunOnCpu(Execution& /*run*/) const {
  SumOnCpu(args);
  return absl::OkStatus();
}

absl::Status SumStage::Launch(Execution& run) const { return Launched(LaunchSum(args, run.queue)); }

}  // namespace moeroute::kernels
