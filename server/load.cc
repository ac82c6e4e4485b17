#include "server/load.h"

#include <spdlog/spdlog.h>

#include <condition_variable>
#include <ranges>

#include "kernels/cuda/runtime.h"
#include "kernels/engine/tensor_memory.h"
#include "kernels/size_limits.h"
#include "lane/server/step_kernels.h"

namespace moeroute::server {
namespace {

using lane::Tally;

constexpr size_t kMaxTables = 2048;
constexpr std::chrono::minutes kPeriod(1);

int64_t LayerOf(const Route& route, int64_t default_layer) {
  return route.layer == -1 ? default_layer : route.layer;
}

// With its placement in host memory.
absl::StatusOr<Route> OnHost(Route route, const Executor& executor) {
  for (Tensor* table : {&route.logical_to_physical_map, &route.logical_replica_count}) {
    if (!table->device.is_cuda()) continue;
    ASSIGN_OR_RETURN(*table, kernels::Clone(*table, Device::Cpu(), executor.Borrow().get()));
  }
  return route;
}

}  // namespace

absl::StatusOr<Tensor> Load::NewTable(int64_t experts, Device device) {
  if (device.is_cuda() && !windows_.contains(device.cuda_ordinal)) {
    Window window;
    ASSIGN_OR_RETURN(window.stream, kernels::NewStream(device));
    void* pinned = nullptr;
    RETURN_IF_ERROR(kernels::OnDevice(device, [&] {
      return kernels::CudaStatus(
          cudaMallocHost(&pinned, (Tally::kExperts + kMaxExperts) * sizeof(uint64_t)),
          "pinning host memory");
    }));
    window.pinned = {pinned, [device](void* done) {
                       const kernels::DeviceScope scope(device);
                       cudaFreeHost(done);
                     }};
    windows_.emplace(device.cuda_ordinal, std::move(window));
  }
  const std::vector<uint64_t> zeros(Tally::kExperts + experts);
  ASSIGN_OR_RETURN(Tensor table,
                   kernels::Allocate(Tensor::Vector(DType::kInt64, std::ssize(zeros)), device));
  RETURN_IF_ERROR(kernels::WriteBytes(zeros.data(), table.span_bytes(), table.data, device));
  return table;
}

uint64_t* Load::CountersFor(const Key& key) {
  const std::lock_guard lock(mutex_);
  if (!on_) return nullptr;
  if (const auto found = tables_.find(key); found != tables_.end())
    return found->second.as<uint64_t>();
  if (tables_.size() == kMaxTables) return nullptr;
  const absl::StatusOr<Tensor> table = NewTable(std::get<1>(key), {std::get<2>(key)});
  if (!table.ok()) return nullptr;
  if (tables_.size() + 1 == kMaxTables)
    spdlog::warn("load is counted for {} kinds of layer, and will be for no more", kMaxTables);
  recent_.try_emplace({std::get<0>(key), std::get<1>(key)});
  return tables_.emplace(key, *table).first->second.as<uint64_t>();
}

Tally Load::For(const Route& route, int64_t default_layer, Device device, const void* counter) {
  if (route.layer == Route::kUncounted) return {};
  const int64_t layer = LayerOf(route, default_layer);
  const int64_t experts = kernels::CountedIds(route);
  uint64_t* const counters =
      CountersFor({layer, experts, device.cuda_ordinal, device.is_cuda() ? nullptr : counter});
  Rearrange(route, default_layer);
  return {.counters = counters,
          .experts = kernels::Narrow(experts),
          .aligns_every_id = experts > 0 && (!route.expert_map.given() || route.map_after)};
}

std::shared_ptr<void> Load::Follow(const Route& route, int64_t default_layer,
                                   const lane::Word<uint64_t>* ledger) {
  const Kind kind = {LayerOf(route, default_layer), kernels::CountedIds(route)};
  const std::lock_guard lock(mutex_);
  if (!recent_.contains(kind)) return nullptr;
  return ledgers_.try_emplace(kind, kind.second).first->second.Follow(ledger);
}

void Load::Count(const kernels::Operator& op, kernels::Plan* plan, const Executor& executor) {
  Route route;
  if (const auto* align = std::get_if<AlignBlockSize>(&op)) {
    // It has no experts, so of its ids only the number is used.
    route.out = {
        .ids = kernels::DenseAt(align->topk_ids, nullptr, align->out.sorted_token_ids.device),
        .sorted_token_ids = align->out.sorted_token_ids,
        .num_tokens_post_pad = align->out.num_tokens_post_pad};
  } else if (const auto* whole = std::get_if<Route>(&op)) {
    const absl::StatusOr<Route> known =
        OnHost(plan != nullptr ? std::get<Route>(plan->Prototype()) : *whole, executor);
    if (!known.ok()) return;
    route = *known;
    route.out = whole->out;
  }
  if (route.out.ids.size() == 0) return;
  const Device device = route.out.ids.device;
  if (route.out.sorted_token_ids.device != device || route.out.num_tokens_post_pad.device != device)
    route.out.num_tokens_post_pad = {};  // One device cannot count them all.
  const Tally tally = For(route, -1, device, this).WithOutputs(route.out);
  if (!device.is_cuda()) {
    const std::lock_guard lock(counting_mutex_);
    return tally.Count(0, 1);
  }
  const std::shared_ptr<CUstream_st> stream = executor.Borrow();
  const kernels::DeviceScope scope(device);
  lane::LaunchDeliveries({{lane::Delivery{.tally = tally}}}, executor.queue());
  cudaStreamSynchronize(stream.get());
}

absl::StatusOr<uint64_t*> Load::Fetch(const Tensor& table) {
  if (!table.device.is_cuda()) return table.as<uint64_t>();
  std::unique_lock lock(mutex_);
  const Window& window = windows_.at(table.device.cuda_ordinal);
  lock.unlock();
  const Tensor copy = kernels::DenseAt(table, window.pinned.get(), Device::Cpu());
  RETURN_IF_ERROR(kernels::Copy(table, copy, window.stream.get()));
  RETURN_IF_ERROR(kernels::Synchronize(table.device, window.stream.get()));
  return copy.as<uint64_t>();
}

std::vector<uint64_t> Load::Total(const Kind& kind) {
  const auto [layer, experts] = kind;
  std::unique_lock lock(mutex_);
  const std::map<Key, Tensor> tables(tables_.lower_bound({layer, experts, -1, nullptr}),
                                     tables_.lower_bound({layer, experts + 1, -1, nullptr}));
  lock.unlock();
  std::vector<uint64_t> total(Tally::kExperts + experts);
  bool whole = true;
  for (const auto& [key, table] : tables) {
    const absl::StatusOr<uint64_t*> counters = Fetch(table);
    whole &= counters.ok();
    for (size_t i = 0; counters.ok() && i < total.size(); ++i)
      total[i] += std::atomic_ref((*counters)[i]).load();
  }
  lock.lock();
  if (const auto found = ledgers_.find(kind); found != ledgers_.end())
    found->second.AddTo(std::span(total).subspan(Tally::kExperts));
  if (whole) recent_.at(kind).Advance(std::span(total).subspan(Tally::kExperts));
  return total;
}

std::vector<Load::Kind> Load::Kinds() {
  const std::lock_guard lock(mutex_);
  const auto kinds = std::views::keys(recent_);
  return {kinds.begin(), kinds.end()};
}

void Load::Rearrange(const Route& route, int64_t default_layer) {
  Rearrange({LayerOf(route, default_layer), kernels::CountedIds(route)}, Arrangement::Of(route));
}

void Load::Rearrange(const Kind& kind, Arrangement arrangement) {
  std::unique_lock lock(mutex_);
  const auto found = recent_.find(kind);
  if (found == recent_.end() || found->second.arrangement() == arrangement) return;
  if (found->second.arrangement().expert_of.empty())
    return found->second.Rearrange(std::move(arrangement));
  lock.unlock();
  const std::lock_guard reading(reading_mutex_);
  Total(kind);
  lock.lock();
  found->second.Rearrange(std::move(arrangement));
}

void Load::EndPeriod() {
  const std::lock_guard reading(reading_mutex_);
  for (const Kind& kind : Kinds()) {
    Total(kind);
    const std::lock_guard lock(mutex_);
    recent_.at(kind).EndPeriod();
  }
}

void Load::EndPeriods(const std::stop_token& stop) {
  std::mutex unshared;
  std::unique_lock lock(unshared);
  std::condition_variable_any timer;
  while (!timer.wait_for(lock, stop, kPeriod, [&] { return stop.stop_requested(); })) EndPeriod();
}

void Load::Read(v1::GetActivityResponse& activity) {
  const std::lock_guard reading(reading_mutex_);
  for (const Kind& kind : Kinds()) {
    const std::vector<uint64_t> total = Total(kind);
    activity.set_aligned_routes(activity.aligned_routes() + total[Tally::kAlignedRoutes]);
    activity.set_aligned_slots(activity.aligned_slots() + total[Tally::kAlignedSlots]);
    if (kind.second == 0) continue;
    v1::GetActivityResponse::Layer& layer = *activity.add_layers();
    layer.set_layer(kind.first);
    layer.mutable_load()->Assign(total.begin() + Tally::kExperts, total.end());
    const std::lock_guard lock(mutex_);
    recent_.at(kind).Describe(layer);
  }
}

}  // namespace moeroute::server
