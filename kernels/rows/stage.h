#pragma once

#include "kernels/pipeline.h"
#include "kernels/rows/scatter.h"
#include "kernels/rows/sum.h"

namespace moeroute::kernels {

struct ScatterStage final : Stage {
  absl::Status RunOnCpu(Execution& run) const override;
  absl::Status Launch(Execution& run) const override;

  ScatterArgs args;
};

struct SumStage final : Stage {
  absl::Status RunOnCpu(Execution& run) const override;
  absl::Status Launch(Execution& run) const override;

  SumArgs args;
};

}  // namespace moeroute::kernels
