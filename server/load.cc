#include "server/load.h"

#include <condition_variable>
#include <ranges>
#include <set>

#include "kernels/checker.h"
#include "kernels/cuda/runtime.h"
#include "kernels/engine/tensor_memory.h"
#include "kernels/size_limits.h"
#include "lane/server/logger.h"
#include "lane/server/step_kernels.h"

namespace moeroute::server {
namespace {

using lane::Tally;

constexpr size_t kMaxLayerLoads = 2048;
constexpr size_t kMaxModelBytes = 256;
constexpr size_t kMostPlacementsOfCalls = 8;  // For a layer, at once.
constexpr std::chrono::minutes kPeriod(1);
constexpr int kPeriodsUntilForgotten = 15;

// With its placement in host memory.
absl::StatusOr<Route> OnHost(Route route, const Executor& executor) {
  for (Tensor* table : {&route.logical_to_physical_map, &route.logical_replica_count}) {
    if (!table->device.is_cuda()) continue;
    ASSIGN_OR_RETURN(*table, kernels::Clone(*table, Device::Cpu(), executor.Borrow().get()));
  }
  return route;
}

absl::Status CheckReport(const v1::ReportLoadRequest::Layer& layer, kernels::Checker& check) {
  const int experts = layer.load_size();
  const int slots = layer.physical_to_logical_map_size();
  check.Range("layers.layer", layer.layer(), -1, kMaxLayers - 1);
  check.Range("the length of layers.load", experts, 1, kMaxExperts);
  check.Range("layers.topk", layer.topk(), 1, experts);
  check.Range("the length of layers.physical_to_logical_map", slots, 0, kMaxExperts);
  check.Range("the length of layers.rank_load", layer.rank_load_size(), 0, kMaxExperts);
  for (const int32_t expert : layer.physical_to_logical_map())
    check.Range("layers.physical_to_logical_map", expert, -1, experts - 1);
  return check.status();
}

}  // namespace

class Load::Counter {
 public:
  Key key;
  Arrangement arrangement;
  CounterPool::Table table;
  Tally tally;
  const kernels::Plan* plan = nullptr;  // A lane's.
  const lane::Word<uint64_t>* ledger = nullptr;
  std::vector<uint64_t> ledger_seen;
};

absl::Status Load::CheckModel(std::string_view field, const std::string& model) {
  if (model.size() <= kMaxModelBytes) return absl::OkStatus();
  return Invalid("%s must have at most %d bytes, got %d", field, kMaxModelBytes, model.size());
}

LayerLoad* Load::LoadOf(const Key& key) {
  if (layers_.size() == kMaxLayerLoads && !layers_.contains(key)) return nullptr;
  const auto [found, is_new] = layers_.try_emplace(key, key.experts);
  if (is_new && layers_.size() == kMaxLayerLoads)
    Logger().warn("load is counted for {} layers, and for no more until some end", kMaxLayerLoads);
  return &found->second;
}

void Load::Collect(Counter& counter) {
  std::vector<uint64_t> gained = pool_.Gained(counter.table);
  aligned_routes_ += gained[Tally::kAlignedRoutes];
  aligned_slots_ += gained[Tally::kAlignedSlots];
  const std::span by_id = std::span(gained).subspan(Tally::kExperts);
  for (size_t id = 0; id < counter.ledger_seen.size(); ++id) {
    const uint64_t now = counter.ledger[id].Load();
    by_id[id] += now - std::exchange(counter.ledger_seen[id], now);
  }
  layers_.at(counter.key).Add(counter.arrangement.Fold(by_id));
}

void Load::Place(const Key& key, const Arrangement& arrangement) {
  for (auto [each, end] = counters_.equal_range(key); each != end; ++each) Collect(*each->second);
  layers_.at(key).Place(arrangement);
}

std::shared_ptr<Load::Counter> Load::Open(const Key& key, const Route& route, Device device,
                                          const kernels::Plan* plan) {
  if (!on_ || route.layer == Route::kUncounted) return nullptr;
  const int32_t ids = kernels::Narrow(kernels::CountedIds(route));
  auto counter = std::make_unique<Counter>(key, Arrangement::Of(route));
  const std::lock_guard lock(mutex_);
  if (LoadOf(key) == nullptr) return nullptr;
  std::optional table = pool_.Take(Tally::kExperts + ids, device);
  if (!table) return nullptr;
  counter->table = *std::move(table);
  counter->tally = {.counters = counter->table.counters(),
                    .experts = ids,
                    .aligns_every_id = ids > 0 && (!route.expert_map.given() || route.map_after)};
  counter->plan = plan;
  Place(key, counter->arrangement);
  const auto entry = counters_.emplace(key, counter.get());
  return {counter.release(), [this, entry](Counter* done) {
            const std::unique_ptr<Counter> owned(done);
            const std::lock_guard ending(mutex_);
            Collect(*done);
            pool_.GiveBack(std::move(done->table));
            counters_.erase(entry);
          }};
}

std::shared_ptr<Load::Counter> Load::ForLane(const std::string& model, kernels::Plan& plan,
                                             int64_t place, Device device) {
  const Route route = std::get<Route>(plan.Prototype());
  const int64_t layer = route.layer == -1 ? place : route.layer;
  return Open({model, layer, route.config.num_experts, route.config.topk}, route, device, &plan);
}

Tally Load::TallyOf(const std::shared_ptr<Counter>& counter) {
  return counter != nullptr ? counter->tally : Tally();
}

void Load::Follow(Counter& counter, const lane::Word<uint64_t>* ledger) {
  const std::lock_guard lock(mutex_);
  counter.ledger = ledger;
  for (int32_t id = 0; id < counter.tally.experts; ++id)
    counter.ledger_seen.push_back(ledger[id].Load());
}

void Load::Rearrange(kernels::Plan& plan) {
  const kernels::Operator op = plan.Prototype();
  if (!std::holds_alternative<Route>(op)) return;
  const Arrangement arrangement = Arrangement::Of(std::get<Route>(op));
  const std::lock_guard lock(mutex_);
  for (const auto& [key, counter] : counters_) {
    if (counter->plan != &plan || counter->arrangement == arrangement) continue;
    Place(key, arrangement);
    counter->arrangement = arrangement;
  }
}

std::shared_ptr<Load::Counter> Load::ForCall(const Key& key, const Route& route, Device device) {
  const Arrangement arrangement = Arrangement::Of(route);
  const int64_t ids = kernels::CountedIds(route);
  const std::lock_guard lock(calls_mutex_);
  const auto [first, end] = of_calls_.equal_range(key);
  for (const auto& [same, counter] : std::ranges::subrange(first, end)) {
    if (counter->table.memory.device == device && counter->tally.experts == ids &&
        counter->arrangement == arrangement) {
      return counter;
    }
  }
  if (of_calls_.count(key) == kMostPlacementsOfCalls) of_calls_.erase(first);
  std::shared_ptr<Counter> counter = Open(key, route, device, nullptr);
  if (counter != nullptr) of_calls_.emplace(key, counter);
  return counter;
}

void Load::Count(const std::string& model, const kernels::Operator& op, kernels::Plan* plan,
                 const Executor& executor) {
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
  if (route.out.ids.size() == 0 || !on_ || route.layer == Route::kUncounted) return;
  const Device device = route.out.ids.device;
  if (route.out.sorted_token_ids.device != device || route.out.num_tokens_post_pad.device != device)
    route.out.num_tokens_post_pad = {};  // One device cannot count them all.
  const std::shared_ptr<Counter> counter =
      ForCall({model, route.layer, route.config.num_experts, route.config.topk}, route, device);
  if (counter == nullptr) return;
  Tally tally = counter->tally.WithOutputs(route.out);
  tally.aligns_every_id = tally.experts > 0 && (!route.expert_map.given() || route.map_after);
  if (!device.is_cuda()) {
    const std::lock_guard lock(calls_mutex_);
    return tally.Count(0, 1);
  }
  const std::shared_ptr<CUstream_st> stream = executor.Borrow();
  const kernels::DeviceScope scope(device);
  lane::LaunchDeliveries({{lane::Delivery{.tally = tally}}}, executor.queue());
  cudaStreamSynchronize(stream.get());
}

absl::Status Load::Add(const v1::ReportLoadRequest& report) {
  RETURN_IF_ERROR(CheckModel("model", report.model()));
  kernels::Checker check(kernels::Checker::Tables::kTrust);
  check.Range("the length of layers", report.layers_size(), 0, kMaxLayers);
  for (const auto& layer : report.layers()) RETURN_IF_ERROR(CheckReport(layer, check));
  const std::lock_guard lock(mutex_);
  const auto key_of = [&](const v1::ReportLoadRequest::Layer& layer) {
    return Key{report.model(), layer.layer(), layer.load_size(), layer.topk()};
  };
  for (const auto& layer : report.layers()) {
    if (LoadOf(key_of(layer)) != nullptr) continue;
    return absl::ResourceExhaustedError(
        absl::StrFormat("a server counts the load of at most %d layers", kMaxLayerLoads));
  }
  for (const auto& layer : report.layers()) {
    const auto& slots = layer.physical_to_logical_map();
    Arrangement arrangement = {
        {slots.begin(), slots.end()}, layer.load_size(), layer.rank_load_size()};
    for (int expert = 0; slots.empty() && expert < layer.load_size(); ++expert)
      arrangement.expert_of.push_back(expert);
    LayerLoad& load = layers_.at(key_of(layer));
    load.Place(arrangement);
    load.Add({{layer.load().begin(), layer.load().end()},
              {layer.rank_load().begin(), layer.rank_load().end()}});
  }
  return absl::OkStatus();
}

void Load::EndPeriod() {
  {
    const std::lock_guard lock(calls_mutex_);
    of_calls_.clear();
  }
  const std::lock_guard lock(mutex_);
  for (const auto& [key, counter] : counters_) Collect(*counter);
  for (auto& [key, load] : layers_) load.EndPeriod(std::chrono::seconds(kPeriod).count());
  period_began_ = Clock::now();
  std::erase_if(layers_, [&](const auto& each) {
    return each.second.idle_periods() >= kPeriodsUntilForgotten && !counters_.contains(each.first);
  });
}

void Load::EndPeriods(const std::stop_token& stop) {
  std::mutex unshared;
  std::unique_lock lock(unshared);
  std::condition_variable_any timer;
  while (!timer.wait_for(lock, stop, kPeriod, [&] { return stop.stop_requested(); })) EndPeriod();
}

void Load::Read(v1::GetActivityResponse& activity) {
  const std::lock_guard lock(mutex_);
  for (const auto& [key, counter] : counters_) Collect(*counter);
  activity.set_aligned_routes(aligned_routes_);
  activity.set_aligned_slots(aligned_slots_);
  // Models without a name are told apart by their expert counts, and failing that by their top-k.
  std::map<int64_t, std::set<int64_t>> unnamed;
  for (const auto& [key, load] : layers_) {
    if (key.model.empty()) unnamed[key.experts].insert(key.topk);
  }
  const auto seconds = std::chrono::ceil<std::chrono::seconds>(Clock::now() - period_began_);
  for (const auto& [key, load] : layers_) {
    if (key.experts == 0) continue;
    v1::GetActivityResponse::Layer& layer = *activity.add_layers();
    const bool needs_name = key.model.empty() && unnamed[key.experts].size() > 1;
    layer.set_model(needs_name ? absl::StrCat("top-", key.topk) : key.model);
    layer.set_layer(key.layer);
    layer.set_topk(key.topk);
    load.Describe(seconds.count(), layer);
  }
}

}  // namespace moeroute::server
