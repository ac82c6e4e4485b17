#include "kernels/ragged/ragged.h"

#include "kernels/checker.h"
#include "kernels/engine/backend.h"
#include "kernels/pipeline.h"
#include "kernels/ragged/tables.h"
#include "kernels/size_limits.h"

namespace moeroute::kernels {
namespace {

const KernelLoader kLoader(LoadRaggedKernel);

struct RaggedStage final : Stage {
  absl::Status RunOnCpu(Execution& /*run*/) const override {
    for (int32_t route = 0; route < args.routes; ++route) InvertRoute(args, route);
    for (int32_t level = 0; level < kRaggedLevels; ++level) {
      if (level > 0) std::fill_n(TilesAt(args, level), args.tiles_pitch, -1);
      for (int32_t expert = 0, start = 0; expert <= args.experts; ++expert) {
        const int32_t count = CountAt(args, level, expert);
        WriteExpert(args, level, expert, std::exchange(start, start + count), count);
      }
    }
    return absl::OkStatus();
  }
  absl::Status Launch(Execution& run) const override {
    return Launched(LaunchRagged(args, run.queue));
  }

  RaggedArgs args;
};

}  // namespace

absl::Status MakeRagged(const Ragged& call, Stream stream) {
  const int64_t routes = call.row_of_route.size();
  const int64_t experts = call.expert_ends.size();
  Checker check(Checker::Tables::kTrust);
  check.Range("the expert count", experts, 1, kMaxExperts);
  const auto needs = [&](std::string_view name, const Tensor& tensor, DType dtype, bool fits) {
    check.That(fits && tensor.dtype == dtype && tensor.device == call.tiles.device,
               "%s must fit %d routes and %d experts, on the others' device, got %s", name, routes,
               experts, tensor.ToString());
  };
  using enum DType;
  needs("row_of_route", call.row_of_route, kInt32, routes <= kMaxRoutes);
  needs("expert_ends", call.expert_ends, kInt32, true);
  needs("weights", call.weights, kFloat32, call.weights.size() == routes);
  needs("route_of_row", call.route_of_row, kInt32, call.route_of_row.size() == routes);
  needs("row_weights", call.row_weights, kFloat32, call.row_weights.size() == routes);
  needs("counts", call.counts, kInt32, call.counts.size() == experts);
  needs("starts", call.starts, kInt32,
        call.starts.rows() == kRaggedLevels && call.starts.columns() > experts);
  needs("tiles", call.tiles, kInt32, call.tiles.rows() == kRaggedLevels - 1);
  RETURN_IF_ERROR(check.status());
  Pipeline pipeline;
  pipeline.Add<RaggedStage>().args = {Narrow(routes),
                                      Narrow(experts),
                                      call.row_of_route.as<int32_t>(),
                                      call.expert_ends.as<int32_t>(),
                                      call.weights.as<float>(),
                                      call.route_of_row.as<int32_t>(),
                                      call.row_weights.as<float>(),
                                      call.counts.as<int32_t>(),
                                      call.starts.as<int32_t>(),
                                      Narrow(call.starts.columns()),
                                      call.tiles.as<int32_t>(),
                                      Narrow(call.tiles.columns())};
  ASSIGN_OR_RETURN(Backend* const backend, Backend::For(call.tiles.device));
  return backend->Launch(pipeline, {.stream = stream});
}

}  // namespace moeroute::kernels
