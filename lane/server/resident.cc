#include "lane/server/resident.h"

#include <algorithm>

#include "kernels/cuda/runtime.h"
#include "lane/server/logger.h"
#include "memory/host.h"
#include "memory/pinned.h"

namespace moeroute::lane {
namespace {

// Longer than the gap between two layers. After a longer pause the host serves one step.
constexpr std::chrono::milliseconds kLingering(5);
// A cluster needs eight empty multiprocessors side by side. More lanes' waits could leave it none.
constexpr int kMostBusyLanes = 16;
// A lane's owner takes about as long between two steps as a cluster takes for one.
constexpr int kBusyLanesACluster = 2;

}  // namespace

absl::StatusOr<std::unique_ptr<Resident>> Resident::Open(const ServingDevice& gpu) {
  std::unique_ptr<Resident> resident(new Resident(gpu));
  RETURN_IF_ERROR(kernels::OnDevice(gpu.device, [&] {
    return kernels::CudaStatus(LoadResidentKernel(gpu.gpu), "loading the resident kernel");
  }));
  ASSIGN_OR_RETURN(const memory::Shareable loan, memory::CreateHost(sizeof(Loan)));
  resident->loan_ = loan.region;
  ASSIGN_OR_RETURN(resident->loan_on_gpu_, memory::SeenFrom(gpu.device, loan.region));
  // A kernel's first launch can wait for all others, and so must not come while a step waits.
  RETURN_IF_ERROR(resident->LaunchForLent());
  RETURN_IF_ERROR(kernels::Synchronize(gpu.device, gpu.stream.get()));
  return resident;
}

absl::Status Resident::LaunchForLent() {
  return kernels::OnDevice(gpu_.device, [&] {
    return kernels::CudaStatus(
        LaunchResident(loan_on_gpu_.as<Loan>(), kernels::Narrow(std::ssize(lent_)), clusters_,
                       ++launches_, gpu_.queue()),
        "launching the resident kernel");
  });
}

Resident::~Resident() { kernels::Synchronize(gpu_.device, gpu_.stream.get()).IgnoreError(); }

void Resident::Note(const ServedLane& lane, ServedLane::News news) {
  stirred_ |= news.request && lane.lendable();
  if (news.served) loan().recalled.Put(launches_);  // That step is queued behind the kernel.
}

void Resident::Tend(const Lanes& lanes) {
  const bool wanted = *gpu_.borrowers > 0;
  if (running()) {
    const auto gone = std::count_if(loan().left.begin(), loan().left.begin() + clusters_,
                                    [&](const auto& left) { return left.Load() == launches_; });
    if (wanted || gone > 0) loan().recalled.Put(launches_);
    if (gone < clusters_) return;
    TakeBack();
  }
  // An answer that is still to be launched must not wait behind the kernel.
  if (std::ranges::any_of(lanes, [](const auto& lane) { return lane->unsent().has_value(); }))
    return;
  const auto now = std::chrono::steady_clock::now();
  if (std::exchange(stirred_, false)) last_traffic_ = now;
  if (!wanted && now - last_traffic_ < kLingering) Launch(lanes, now);
}

void Resident::Launch(Lanes lanes, std::chrono::steady_clock::time_point now) {
  const auto busy = [&](const auto& lane) { return now - lane->seen_at() < kLingering; };
  if (std::ranges::count_if(lanes, busy) > kMostBusyLanes) return;
  std::erase_if(lanes, [](const auto& lane) { return !lane->lendable(); });
  // The clusters take the lanes in turn, so the busy ones are spread evenly.
  const auto busy_lanes =
      static_cast<int>(std::ranges::partition(lanes, busy).begin() - lanes.begin());
  clusters_ =
      std::clamp(kernels::CeilDiv(busy_lanes, kBusyLanesACluster), 1, MostClusters(gpu_.gpu));
  lanes.resize(std::min<size_t>(lanes.size(), Loan::kMaxLanes));
  lent_ = std::move(lanes);
  std::ranges::transform(lent_, loan().lanes.begin(), &ServedLane::Lend);
  if (lent_.empty()) return;
  const absl::Status status = LaunchForLent();
  if (status.ok()) return;
  Logger().warn("{}", status.message());
  last_traffic_ = {};
  TakeBack();
}

void Resident::TakeBack() {
  for (size_t i = 0; i < lent_.size(); ++i) lent_[i]->TakeBack(loan().lanes[i]);
  lent_.clear();
}

}  // namespace moeroute::lane
