#pragma once

#include <optional>

#include "kernels/group/group.h"
#include "kernels/pipeline.h"
#include "kernels/select/select.h"

namespace moeroute::kernels {

// A selection and the groupings that follow it, which one kernel can run if the batch is small.
struct FusedStages {
  SelectArgs select;
  GroupStages groups;
};

struct SelectStage final : Stage {
  SelectArgs ArgsFor(const LaneControls& lane, const float* logits) const;
  // Sets run.id_copy, if a later stage reads it.
  absl::Status MakeIdCopy(Execution& run) const;

  absl::Status RunOnCpu(Execution& run) const override;
  absl::Status Launch(Execution& run) const override;
  size_t ScratchBytes(Stages later) const override;

  SelectArgs args;
};

// Adds a selection with these outputs and row masks.
SelectArgs& AddSelect(Pipeline& pipeline, const Tensor& weights, const Tensor& ids,
                      const Tensor& is_padding, const Tensor& live_rows);

// For a lane's kernels that route a step themselves. Nothing if the pipeline has other stages.
std::optional<FusedStages> FuseAll(const Pipeline& pipeline, const LaneControls& lane);

}  // namespace moeroute::kernels
