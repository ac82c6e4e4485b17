#include "server/lane/resident_kernel.h"

#include "kernels/route/fused.cuh"

namespace moeroute::server {
namespace {

using namespace kernels;  // NOLINT(google-build-using-namespace): this is one of them.

// A look at the host's word takes over a microsecond, in which no request is seen.
constexpr uint64_t kNsBetweenLooks = 50'000;

struct Job {
  static constexpr uint64_t TagOf(uint32_t content) { return uint64_t{content} + 1; }

  uint64_t tag;
  FusedLayout layout;
  SelectArgs select;
  GroupStages groups;
  Tally tally;
};

struct Pick {
  const Job* job;  // Null to leave.
  uint32_t content;
  int32_t seat;
};

// The start of shared memory. Only the first block uses the seats.
struct Shared {
  char all_gather[kAllGatherBytes];
  Pick pick;
  Job job;
  Seat seats[Roster::kMaxSeats];
};

constexpr int kTablesOffset = AlignShared(sizeof(Shared));

int BlocksOn(const GpuInfo& gpu) { return gpu.has_clusters ? kClusterBlocks : 1; }

// One warp looks for requests, from the seat after the last that it served.
class Scanner {
 public:
  __device__ Scanner() : born_(Nanoseconds()), looked_(born_) {}

  __device__ __forceinline__ Pick Next(const Roster& roster, uint32_t number, Seat* seats,
                                       int count) {
    while (Stays(roster, number)) {
      const int mine = (first_ + Lane()) % count;
      const Seat& seat = seats[mine];
      proto::Word::Value request = {seat.answered, 0};
      if (Lane() < count) request = seat.header->request.Load();
      const uint32_t asking = __ballot_sync(kAllLanes, request.sequence == seat.answered + 1);
      const int lane = asking != 0 ? __ffs(asking) - 1 : kWarpSize - 1;
      const int chosen = __shfl_sync(kAllLanes, mine, lane);
      first_ = chosen + 1;
      if (asking == 0) continue;
      const uint32_t content = __shfl_sync(kAllLanes, request.content, lane);
      const auto* jobs = reinterpret_cast<const Job*>(seats[chosen].jobs);
      return {jobs != nullptr ? jobs + seats[chosen].PlaceOf(content) : nullptr, content, chosen};
    }
    return {nullptr, 0, -1};
  }

 private:
  __device__ __forceinline__ bool Stays(const Roster& roster, uint32_t number) {
    const uint64_t now = Nanoseconds();
    if (__any_sync(kAllLanes, now - born_ > proto::kResidentLifeNs)) return false;
    if (__all_sync(kAllLanes, now - looked_ < kNsBetweenLooks)) return true;
    looked_ = now;
    return !__any_sync(kAllLanes, Lane() == 0 && roster.asked.Load().sequence == number);
  }

  uint64_t born_;
  uint64_t looked_;
  int first_ = 0;
};

template <int kIndex = 0>
__device__ __forceinline__ void SelectRow(const Job& job, char* storage, int row, int32_t* ids) {
  if constexpr (kIndex + 1 < kSelectTunings.size()) {
    if (job.layout.row.tuning != kIndex) return SelectRow<kIndex + 1>(job, storage, row, ids);
  }
  using T = Tuned<kIndex>;
  SelectArgs select = job.select;
  RowLayout layout = job.layout.row;
  T::Assume(select, layout);
  typename T::Row selector(select, layout, storage, row);
  T::Write(select, selector, row, ids);
}

__device__ __forceinline__ void Run(const Job& job, const AllGather& gather, uint32_t& gathers) {
  const FusedLayout& layout = job.layout;
  const Tiling tiling = layout.tiling;
  const BlockGrouper grouper(tiling, SharedMemory(kTablesOffset), 0, tiling.tile_routes);
  const int first_row = blockIdx.x * layout.rows_per_block;
  const int end_row = min(first_row + layout.rows_per_block, job.select.rows);
  const int warp = Warp();
  if (first_row + warp < end_row) {
    SelectRow(job, SharedMemory(layout.warps_offset + warp * layout.warp_bytes), first_row + warp,
              grouper.ids());
  }
  if (job.groups.count == 0) return;
  grouper.Clear();
  PrepareStage(grouper, job.groups.stages[0]);
  gather.Run(grouper.ids(), tiling.tile_routes, first_row * job.select.columns,
             end_row * job.select.columns, gathers++);
  if (layout.plain) return GroupAll<true>(grouper, job.groups, tiling.tile_routes);
  GroupAll<false>(grouper, job.groups, tiling.tile_routes);
}

// Only the scanner spins, and not past the kernel's life. The other warps wait for it at a barrier.
__global__ void __launch_bounds__(kMaxGroupWarps* kWarpSize)
    Resident(Roster* const roster, const int count, const uint32_t number) {
  Shared& shared = *reinterpret_cast<Shared*>(SharedMemory());
  const AllGather gather(shared.all_gather);
  AwaitEarlierKernels(/*leaves_room=*/false);
  Scanner scanner;
  const bool keeps_a_seat = blockIdx.x == 0 && threadIdx.x < count;
  const bool leads = blockIdx.x == 0 && threadIdx.x == 0;
  __syncthreads();  // The life has begun before `paused` is read.
  if (keeps_a_seat) {
    Seat seat = roster->seats[threadIdx.x];
    if (seat.paused->Load().content != 0) seat.jobs = nullptr;
    shared.seats[threadIdx.x] = seat;
  }
  __syncthreads();
  gather.AwaitOtherBlocks();

  Pick pick = {};
  for (uint32_t gathers = 0;;) {
    if (blockIdx.x == 0 && Warp() == 0) {
      const Pick next = scanner.Next(*roster, number, shared.seats, count);
      if (Lane() < gridDim.x) *SharedOf(Lane(), &shared.pick) = next;
    }
    SyncCluster();
    pick = shared.pick;
    if (pick.job == nullptr) break;
    static_assert(sizeof(Job) / sizeof(uint64_t) <= kMaxGroupWarps * kWarpSize);
    if (threadIdx.x < sizeof(Job) / sizeof(uint64_t)) {
      reinterpret_cast<uint64_t*>(&shared.job)[threadIdx.x] =
          reinterpret_cast<const uint64_t*>(pick.job)[threadIdx.x];
    }
    __syncthreads();
    if (shared.job.tag != Job::TagOf(pick.content)) break;
    Run(shared.job, gather, gathers);
    SyncCluster();
    if (leads) {
      Seat& seat = shared.seats[pick.seat];
      seat.header->answer.StoreOnGpu(
          {++seat.answered, static_cast<uint32_t>(proto::Verdict::kRoutedByResident)});
    }
    __syncwarp();
    // The scanner has no part in this.
    const int counter = blockIdx.x * blockDim.x + threadIdx.x - kWarpSize;
    if (counter >= 0) shared.job.tally.Count(counter, gridDim.x * blockDim.x - kWarpSize);
  }

  if (keeps_a_seat) {
    Seat& seat = roster->seats[threadIdx.x];
    seat.answered = shared.seats[threadIdx.x].answered;
    seat.has_unserved = pick.seat == threadIdx.x;
    seat.unserved = pick.content;
  }
  __syncthreads();
  if (leads) roster->left.Store({number, 0});
}

}  // namespace

int64_t JobBytes() { return sizeof(Job); }

std::vector<char> MakeJob(uint32_t content, const SelectArgs& select, const GroupStages& groups,
                          const Tally& tally, const GpuInfo& gpu) {
  const auto layout =
      FusedLayout::For(select, groups, gpu, BlocksOn(gpu), kMaxGroupWarps, kTablesOffset);
  if (!layout) return {};
  const Job job = {Job::TagOf(content), *layout, select, groups, tally};
  return {reinterpret_cast<const char*>(&job), reinterpret_cast<const char*>(&job + 1)};
}

cudaError_t LoadResidentKernel(const GpuInfo& gpu) { return LoadKernels(gpu, Resident); }

cudaError_t LaunchResident(Roster* roster, int seats, uint32_t number, const Queue& queue) {
  return Launch(Resident, {BlocksOn(queue.gpu), kMaxGroupWarps, queue.gpu.max_shared_bytes, true},
                queue, roster, seats, number);
}

}  // namespace moeroute::server
