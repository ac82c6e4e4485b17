#pragma once

#include "kernels/group/group.h"
#include "kernels/pipeline.h"

namespace moeroute::kernels {

// After a selection it groups that one's ids, and its own are only a shape.
struct GroupStage final : Stage {
  GroupArgs ArgsFor(const Execution& run) const;

  absl::Status RunOnCpu(Execution& run) const override;
  absl::Status Launch(Execution& run) const override;
  size_t ScratchBytes(Stages later) const override;
  bool ReadsIdCopy() const override { return true; }

  GroupArgs args;
};

// Adds a grouping of `ids` with a bucket for each expert.
GroupArgs& AddGroup(Pipeline& pipeline, const Tensor& ids, const Tensor& live_rows,
                    int64_t experts);

}  // namespace moeroute::kernels
