// The Prometheus metrics. docs/operation.md lists them.
#pragma once

#include <absl/container/flat_hash_map.h>
#include <prometheus/counter.h>
#include <prometheus/gauge.h>
#include <prometheus/histogram.h>
#include <prometheus/registry.h>

#include "server/admission/admission.h"
#include "server/load.h"
#include "transport/address.h"

namespace moeroute::server {

// What is counted as it happens. Every series is there from the start. Thread-safe.
class Metrics {
 public:
  Metrics();

  void CountCall(std::string_view method, absl::StatusCode code) const;

  const std::shared_ptr<prometheus::Registry> registry = std::make_shared<prometheus::Registry>();
  prometheus::Histogram& queue_seconds;
  prometheus::Histogram& run_seconds;
  prometheus::Counter& lane_steps;
  prometheus::Counter& lane_refusals;
  prometheus::Counter& lane_fallbacks;
  prometheus::Gauge& healthy;
  Load load;

 private:
  absl::flat_hash_map<std::string_view, prometheus::Counter*> calls_;
  absl::flat_hash_map<absl::StatusCode, prometheus::Counter*> errors_;
};

// Serves /metrics for as long as the result is held. Fills in a port of 0.
absl::StatusOr<std::shared_ptr<void>> ServeMetrics(transport::Address& address, bool by_expert,
                                                   Metrics& metrics, const Admission& admission);

}  // namespace moeroute::server
