// A kernel behind the wait, only to do nothing, would add a microsecond to each step, and its
// waiting cluster would crowd out the server's. So here the fallback is a branch of the wait.
#include "kernels/route/fused.cuh"
#include "lane/client/call_kernels.h"
#include "lane/client/grid_team.cuh"

namespace moeroute::lane {
namespace {

using namespace kernels;  // NOLINT(google-build-using-namespace): this is one of them.

constexpr int kWarps = kMaxGroupWarps;
constexpr int kAgreedBytes = AlignShared(kMaxAgreed * sizeof(Pick));
constexpr int64_t kMostBytes = 128 << 10;  // Of the inputs, and of the answer.
// The first block submits and routes. Others only share in copying the answer.
constexpr int64_t kMostBytesForOneBlock = 48 << 10;
constexpr int kBlocksForALongAnswer = 3;

// Shared memory holds the team's words, the grouping's tables, and each warp's selection storage.
struct BlockRoute {
  SelectArgs select;
  GroupStages groups;
  RowLayout row;
  Tiling tiling;
  int32_t warps_offset;
  int32_t warp_bytes;
};

template <class T>
__device__ __noinline__ void SelectRows(const BlockRoute& route, int32_t* ids) {
  const int warp = Warp();
  char* const shared = SharedMemory(route.warps_offset + warp * route.warp_bytes);
#pragma unroll 1
  for (int row = warp; row < route.select.rows; row += kWarps) {
    typename T::Row selector(route.select, route.row, shared, row);
    T::Write(route.select, selector, row, ids);
    __syncwarp();
  }
}

template <int kIndex = 0>
__device__ __forceinline__ void SelectUnspecialised(const BlockRoute& route, int32_t* ids) {
  if constexpr (kIndex < kSelectTunings.size()) {
    if constexpr (!Tuned<kIndex>::kTuning.specialised()) {
      if (route.row.tuning == kIndex) return SelectRows<Tuned<kIndex>>(route, ids);
    }
    SelectUnspecialised<kIndex + 1>(route, ids);
  }
}

__device__ __noinline__ void RouteInBlock(const BlockRoute& route) {
  __syncthreads();  // The wait has recorded the live rows.
  const int routes = route.tiling.tile_routes;
  const BlockGrouper grouper(route.tiling, SharedMemory(kAgreedBytes), 0, routes);
  SelectUnspecialised(route, grouper.ids());
  if (route.groups.count == 0) return;
  grouper.Clear();
  PrepareStage(grouper, route.groups.stages[0]);
  GroupAll<false>(grouper, route.groups, routes);
}

__global__ void __launch_bounds__(kWarps* kWarpSize, 2)
    SmallStep(const bool submits, const __grid_constant__ TeamSetup setup,
              const __grid_constant__ WaitCall wait, const __grid_constant__ SubmitCall submit,
              const __grid_constant__ BlockRoute route) {
  GridTeam team(setup, reinterpret_cast<uint64_t*>(SharedMemory()));
  if (submits && blockIdx.x == 0) {
    const TeamSetup alone = {.longest_wait_ns = setup.longest_wait_ns};
    GridTeam first(alone, nullptr);
    Perform(submit, first);
  }
  Perform(wait, team);
  if (MOEROUTE_RARELY(team.agreed()[0].outcome != Pick::kFound) && blockIdx.x == 0)
    RouteInBlock(route);
}

}  // namespace

cudaError_t LoadSmallStepKernel(const GpuInfo& gpu) { return LoadKernels(gpu, SmallStep); }

std::optional<cudaError_t> TryLaunchSmallStep(const SubmitCall* submit, const WaitCall& wait,
                                              const SelectArgs& select, const GroupStages& groups,
                                              const Queue& queue) {
  const int routes = select.rows * select.columns;
  if (routes == 0 || routes > kRoutesForOneLaunch || select.rows > kMaxFusedRows ||
      wait.bytes() > kMostBytes || (submit != nullptr && submit->bytes() > kMostBytes)) {
    return std::nullopt;
  }
  int buckets = 0;
  for (const GroupArgs& stage : groups) buckets = std::max(buckets, stage.buckets);
  const Tiling tiling(routes, kWarps, buckets);
  const RowLayout row = ChooseRowLayout(select, /*may_specialise=*/false);
  const int warp_bytes =
      WithTuning(row.tuning, [&]<class T>(T) { return T::Row::SharedBytes(select); });
  const BlockRoute route = {select,    groups, row, tiling, kAgreedBytes + tiling.SharedBytes(),
                            warp_bytes};
  const int shared_bytes = route.warps_offset + kWarps * warp_bytes;
  if (shared_bytes > queue.gpu.max_shared_bytes) return std::nullopt;
  const int blocks = wait.bytes() > kMostBytesForOneBlock ? kBlocksForALongAnswer : 1;
  return Launch(SmallStep, {blocks, kWarps, shared_bytes}, queue, submit != nullptr,
                {wait.scratch(), wait.longest_wait_ns(), Phase::kWhole, blocks}, wait,
                submit != nullptr ? *submit : SubmitCall(), route);
}

}  // namespace moeroute::lane
