#pragma once

#include "kernels/gate/product.h"
#include "kernels/pipeline.h"

namespace moeroute::kernels {

// Without `args.logits` it keeps them for the selection that follows.
struct GateStage final : Stage {
  absl::Status RunOnCpu(Execution& run) const override;
  absl::Status Launch(Execution& run) const override;
  size_t ScratchBytes(Stages later) const override;

  GateArgs args;
};

}  // namespace moeroute::kernels
