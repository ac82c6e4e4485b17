#include "kernels/group/stage.h"

#include "kernels/group/group_cpu.h"
#include "kernels/group/group_cuda.h"

namespace moeroute::kernels {
namespace {

const KernelLoader kLoader(LoadGroupKernels);

}  // namespace

GroupArgs GroupStage::ArgsFor(const Execution& run) const {
  GroupArgs now = args;
  now.only_if = run.lane.only_if;
  if (run.id_copy != nullptr) now.ids = {run.id_copy, DType::kInt32};
  return now;
}

absl::Status GroupStage::RunOnCpu(Execution& run) const {
  ASSIGN_OR_RETURN(int32_t* const ids, run.Scratch<int32_t>(args.routes));
  ASSIGN_OR_RETURN(int16_t* const buckets, run.Scratch<int16_t>(args.routes));
  GroupOnCpu(ArgsFor(run), ids, buckets);
  return absl::OkStatus();
}

absl::Status GroupStage::Launch(Execution& run) const {
  ASSIGN_OR_RETURN(char* const scratch, run.Scratch<char>(GroupScratchBytes(args)));
  return Launched(LaunchGroup(ArgsFor(run), scratch, run.queue));
}

size_t GroupStage::ScratchBytes(Stages /*later*/) const { return GroupScratchBytes(args); }

GroupArgs& AddGroup(Pipeline& pipeline, const Tensor& ids, const Tensor& live_rows,
                    int64_t experts) {
  return pipeline.Add<GroupStage>().args = {.ids = IntegersOf(ids),
                                            .live_rows = live_rows.as<int32_t>(),
                                            .rows = Narrow(ids.rows()),
                                            .columns = Divisor(ids.columns()),
                                            .routes = Narrow(ids.size()),
                                            .experts = Narrow(experts),
                                            .buckets = Narrow(experts),
                                            .local_experts = Narrow(experts)};
}

}  // namespace moeroute::kernels
