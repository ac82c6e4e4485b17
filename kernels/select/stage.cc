#include "kernels/select/stage.h"

#include <algorithm>

#include "kernels/group/stage.h"
#include "kernels/route/fused_cuda.h"
#include "kernels/select/select_cpu.h"
#include "kernels/select/select_cuda.h"
#include "kernels/select/unusual_cuda.h"

namespace moeroute::kernels {
namespace {

const std::array kLoaders = {KernelLoader(LoadSelectKernels), KernelLoader(LoadUnusualKernel),
                             KernelLoader(LoadFusedKernels)};

bool NeedIdCopy(Stages stages) { return std::ranges::any_of(stages, &Stage::ReadsIdCopy); }

// Takes the groupings at the start of `later`. A fused kernel leaves no copy of the ids.
std::optional<FusedStages> Fuse(const SelectArgs& select, Stages later) {
  if (IsUnusual(select)) return std::nullopt;
  FusedStages fused = {select};
  for (GroupArgs& group : fused.groups.stages) {
    const GroupStage* const stage = FirstAs<GroupStage>(later);
    if (stage == nullptr) break;
    group = stage->args;
    ++fused.groups.count;
    later = later.subspan(1);
  }
  return NeedIdCopy(later) ? std::nullopt : std::optional(fused);
}

}  // namespace

SelectArgs SelectStage::ArgsFor(const LaneControls& lane, const float* logits) const {
  SelectArgs now = args;
  now.only_if = lane.only_if;
  now.row_states = lane.row_states;
  if (lane.live_rows != nullptr) now.live_rows = lane.live_rows;
  if (logits != nullptr) now.logits.data = logits;
  return now;
}

size_t SelectStage::ScratchBytes(Stages later) const {
  return NeedIdCopy(later) ? sizeof(int32_t) * args.rows * args.columns : 0;
}

absl::Status SelectStage::MakeIdCopy(Execution& run) const {
  ASSIGN_OR_RETURN(run.id_copy, run.Scratch<int32_t>(ScratchBytes(run.later) / sizeof(int32_t)));
  return absl::OkStatus();
}

absl::Status SelectStage::RunOnCpu(Execution& run) const {
  RETURN_IF_ERROR(MakeIdCopy(run));
  SelectOnCpu(ArgsFor(run.lane, run.logits), run.id_copy, 0, args.rows);
  return absl::OkStatus();
}

absl::Status SelectStage::Launch(Execution& run) const {
  const SelectArgs now = ArgsFor(run.lane, run.logits);
  if (const auto fused = Fuse(now, run.later); fused && fused->groups.count > 0) {
    if (const std::optional<cudaError_t> error = TryLaunchFused(now, fused->groups, run.queue)) {
      run.later = run.later.subspan(fused->groups.count);
      return Launched(*error);
    }
  }
  RETURN_IF_ERROR(MakeIdCopy(run));
  return Launched((IsUnusual(now) ? LaunchUnusual : LaunchSelect)(now, run.id_copy, run.queue));
}

SelectArgs& AddSelect(Pipeline& pipeline, const Tensor& weights, const Tensor& ids,
                      const Tensor& is_padding, const Tensor& live_rows) {
  return pipeline.Add<SelectStage>().args = {.rows = Narrow(ids.rows()),
                                             .is_padding = is_padding.as<uint8_t>(),
                                             .live_rows = live_rows.as<int32_t>(),
                                             .weights = weights.as<float>(),
                                             .ids = IntegersOf(ids),
                                             .columns = Narrow(ids.columns())};
}

std::optional<FusedStages> FuseAll(const Pipeline& pipeline, const LaneControls& lane) {
  const SelectStage* const select = FirstAs<SelectStage>(pipeline.stages());
  if (select == nullptr) return std::nullopt;
  const Stages later = pipeline.stages().subspan(1);
  const std::optional<FusedStages> fused = Fuse(select->ArgsFor(lane, nullptr), later);
  return fused && fused->groups.count == std::ssize(later) ? fused : std::nullopt;
}

}  // namespace moeroute::kernels
