#include "server/metrics.h"

#include <absl/strings/str_cat.h>
#include <prometheus/exposer.h>

#include <algorithm>
#include <numeric>

namespace moeroute::server {
namespace {

using prometheus::BuildCounter;
using prometheus::BuildGauge;
using prometheus::Registry;

template <class Builder>
auto& Family(Builder builder, Registry& registry, std::string_view name, const std::string& help) {
  return builder.Name(absl::StrCat("moeroute_", name)).Help(help).Register(registry);
}

prometheus::Histogram& Seconds(Registry& registry, std::string_view name, const std::string& help) {
  const prometheus::Histogram::BucketBoundaries bounds = {1e-5, 3e-5, 1e-4, 3e-4, 1e-3,
                                                          3e-3, 0.01, 0.03, 0.1,  1};
  return Family(prometheus::BuildHistogram(), registry, name, help).Add({}, bounds);
}

// The largest over the mean.
double Imbalance(const google::protobuf::RepeatedField<uint64_t>& load) {
  const uint64_t total = std::reduce(load.begin(), load.end());
  return total == 0 ? 1
                    : static_cast<double>(std::ranges::max(load) * load.size()) /
                          static_cast<double>(total);
}

// What is read when it is asked for.
class Readings : public prometheus::Collectable {
 public:
  Readings(bool by_expert, Load& load, const Admission& admission)
      : by_expert_(by_expert), load_(load), admission_(admission) {}

  std::vector<prometheus::MetricFamily> Collect() const override {
    Registry now;
    const auto gauge = [&](std::string_view name, const std::string& help, uint64_t value) {
      Family(BuildGauge(), now, name, help).Add({}).Set(static_cast<double>(value));
    };
    gauge("sessions", "Open sessions.", admission_.Used(Resource::kSessions).count);
    gauge("buffers", "Clients' buffers.", admission_.Used(Resource::kBuffers).count);
    gauge("plans", "Clients' plans.", admission_.Used(Resource::kPlans).count);
    gauge("lanes", "Open lanes.", admission_.Used(Resource::kLanes).count);
    gauge("calls_in_flight", "RPCs that are being handled.",
          admission_.Used(Resource::kCalls).count);
    gauge("mapped_bytes", "Clients' host and GPU memory that is mapped.",
          admission_.Used(Resource::kBuffers).bytes + admission_.Used(Resource::kLanes).bytes);
    AddLoad(now);
    return now.Collect();
  }

 private:
  void AddLoad(Registry& now) const {
    v1::GetActivityResponse activity;
    load_.Read(activity);
    const auto set = [](auto& family, const prometheus::Labels& labels, uint64_t value) {
      family.Add(labels).Increment(static_cast<double>(value));
    };
    set(Family(BuildCounter(), now, "aligned_routes_total", "Routes that were aligned."), {},
        activity.aligned_routes());
    set(Family(BuildCounter(), now, "aligned_slots_total", "Slots of their blocks, with padding."),
        {}, activity.aligned_slots());
    auto& routes =
        Family(BuildCounter(), now, "layer_routes_total", "Routes to a layer's experts.");
    auto& imbalance = Family(BuildGauge(), now, "layer_imbalance",
                             "The busiest expert's recent routes over the mean.");
    auto& each =
        Family(BuildCounter(), now, "expert_routes_total", "Routes to one logical expert.");
    auto& balance = Family(BuildGauge(), now, "layer_rank_balance",
                           "The mean rank's recent routes over the busiest's.");
    auto& of_expert =
        Family(BuildGauge(), now, "recent_expert_routes", "Recent routes to one logical expert.");
    auto& of_rank = Family(BuildGauge(), now, "recent_rank_routes", "Recent routes to one rank.");
    for (const v1::GetActivityResponse::Layer& layer : activity.layers()) {
      prometheus::Labels labels = {
          {"layer", layer.layer() < 0 ? "none" : absl::StrCat(layer.layer())},
          {"experts", absl::StrCat(layer.load_size())}};
      if (!layer.model().empty()) labels["model"] = layer.model();
      set(routes, labels, std::reduce(layer.load().begin(), layer.load().end()));
      imbalance.Add(labels).Set(Imbalance(layer.recent_load()));
      if (!layer.recent_rank_load().empty())
        balance.Add(labels).Set(1 / Imbalance(layer.recent_rank_load()));
      const auto set_each = [&](auto& family, const std::string& label, const auto& counts) {
        prometheus::Labels own = labels;
        for (int i = 0; by_expert_ && i < counts.size(); ++i) {
          own[label] = absl::StrCat(i);
          set(family, own, counts[i]);
        }
      };
      set_each(each, "expert", layer.load());
      set_each(of_expert, "expert", layer.recent_load());
      set_each(of_rank, "rank", layer.recent_rank_load());
    }
  }

  bool by_expert_;
  Load& load_;
  const Admission& admission_;
};

}  // namespace

Metrics::Metrics()
    : queue_seconds(
          Seconds(*registry, "queue_seconds", "From an operator's RPC to its turn on a device.")),
      run_seconds(Seconds(*registry, "run_seconds", "From then until its outputs are ready.")),
      lane_steps(
          Family(BuildCounter(), *registry, "lane_steps_total", "Lanes' steps that were answered.")
              .Add({})),
      lane_refusals(
          Family(BuildCounter(), *registry, "lane_refusals_total", "Those answered with an error.")
              .Add({})),
      lane_fallbacks(Family(BuildCounter(), *registry, "lane_fallbacks_total",
                            "Steps that lanes took without the server.")
                         .Add({})),
      healthy(Family(BuildGauge(), *registry, "healthy",
                     "Whether every device routed correctly when last tried.")
                  .Add({})) {
  auto& calls = Family(BuildCounter(), *registry, "calls_total", "RPCs that were answered.");
  const auto* service = v1::Tensor::descriptor()->file()->FindServiceByName("Routing");
  for (int i = 0; i < service->method_count(); ++i) {
    const std::string_view method = service->method(i)->name();
    calls_[method] = &calls.Add({{"method", std::string(method)}});
  }
  auto& errors = Family(BuildCounter(), *registry, "errors_total", "Those answered with an error.");
  for (int number = 1; number <= static_cast<int>(absl::StatusCode::kUnauthenticated); ++number) {
    const auto code = static_cast<absl::StatusCode>(number);
    errors_[code] = &errors.Add({{"code", absl::StatusCodeToString(code)}});
  }
}

void Metrics::CountCall(std::string_view method, absl::StatusCode code) const {
  calls_.at(method)->Increment();
  if (code != absl::StatusCode::kOk) errors_.at(code)->Increment();
}

absl::StatusOr<std::shared_ptr<void>> ServeMetrics(transport::Address& address, bool by_expert,
                                                   Metrics& metrics, const Admission& admission) {
  struct Served {
    std::shared_ptr<Readings> readings;
    std::optional<prometheus::Exposer> exposer;
  };
  auto served =
      std::make_shared<Served>(std::make_shared<Readings>(by_expert, metrics.load, admission));
  prometheus::Exposer* exposer = nullptr;
  try {
    // A connection holds a thread until its request has come, or has timed out.
    exposer = &served->exposer.emplace(std::vector<std::string>{
        "listening_ports", address.ToString(), "num_threads", "16", "request_timeout_ms", "1000"});
  } catch (const std::exception&) {
    return absl::UnavailableError("cannot serve metrics on " + address.ToString());
  }
  exposer->RegisterCollectable(metrics.registry);
  exposer->RegisterCollectable(served->readings);
  address.port = absl::StrCat(exposer->GetListeningPorts().at(0));
  return served;
}

}  // namespace moeroute::server
