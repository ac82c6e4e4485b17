#include "kernels/histogram/histogram.h"

#include <algorithm>

#include "kernels/checker.h"
#include "kernels/engine/backend.h"
#include "kernels/histogram/bins.h"
#include "kernels/pipeline.h"
#include "kernels/size_limits.h"

namespace moeroute::kernels {
namespace {

const KernelLoader kLoader(LoadHistogramKernel);

struct HistogramStage final : Stage {
  absl::Status RunOnCpu(Execution& /*run*/) const override {
    for (int32_t layer = 0; layer < args.layers; ++layer) {
      for (int32_t route = 0; route < args.routes; ++route) {
        if (const int32_t slot = args.SlotOf(layer, route); slot >= 0)
          args.ForTotals(layer, slot, [](uint64_t& total) { ++total; });
      }
    }
    return absl::OkStatus();
  }
  absl::Status Launch(Execution& run) const override {
    return Launched(LaunchHistogram(args, run.queue));
  }

  HistogramArgs args;
};

}  // namespace

absl::Status AddToHistogram(const Histogram& call, Stream stream) {
  const int64_t layers = call.ids.rows();
  const int64_t experts = call.by_expert.columns();
  const int64_t slots = call.expert_of_slot.given() ? call.expert_of_slot.columns() : experts;
  const int64_t ranks = call.by_rank.given() ? call.by_rank.columns() : 1;
  Checker check(Checker::Tables::kTrust);
  check.That(std::ranges::count(kIdTypes, call.ids.dtype) > 0, "ids must be integers, got %s",
             call.ids.ToString());
  check.Range("the layer count", layers, 1, kMaxLayers);
  check.Range("the route count", call.ids.columns(), 1, kMaxRoutes);
  check.Range("the slot count", slots, 1, kMaxExperts);
  check.Range("the rank count", ranks, 1, slots);
  for (const Tensor* table : {&call.by_expert, &call.by_rank, &call.expert_of_slot}) {
    check.That((!table->given() && table != &call.by_expert) ||
                   (table->dtype == DType::kInt64 && table->rows() == layers && table->dense() &&
                    table->device == call.ids.device),
               "a table must be int64, with a dense row for each of %d layers, beside ids, got %s",
               layers, table->ToString());
  }
  RETURN_IF_ERROR(check.status());
  Pipeline pipeline;
  pipeline.Add<HistogramStage>().args = {Narrow(layers),
                                         Narrow(call.ids.columns()),
                                         Narrow(slots),
                                         Narrow(experts),
                                         Narrow(ranks),
                                         Partition(slots, ranks),
                                         IntegersOf(call.ids),
                                         call.ids.stride(),
                                         IntegersOf(call.expert_of_slot),
                                         call.by_expert.as<uint64_t>(),
                                         call.by_rank.as<uint64_t>()};
  ASSIGN_OR_RETURN(Backend* const backend, Backend::For(call.ids.device));
  return backend->Launch(pipeline, {.stream = stream});
}

}  // namespace moeroute::kernels
