#pragma once

#include "kernels/pipeline.h"
#include "kernels/spread/spread.h"

namespace moeroute::kernels {

// It follows a selection.
struct SpreadStage final : Stage {
  absl::Status RunOnCpu(Execution& run) const override;
  absl::Status Launch(Execution& run) const override;
  size_t ScratchBytes(Stages later) const override;
  bool ReadsIdCopy() const override { return true; }

  SpreadArgs args;
};

}  // namespace moeroute::kernels
