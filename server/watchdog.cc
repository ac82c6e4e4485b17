#include "server/watchdog.h"

#include <future>

#include "kernels/status.h"

namespace moeroute::server {
namespace {

constexpr std::chrono::seconds kInterval(10);

absl::Status Probe(const Executor& executor) {
  const std::array<float, 4> logits = {0, 2, 1, 3};
  std::array<int32_t, 2> ids = {};
  std::array<int32_t, 4> sorted = {};
  kernels::Operator op =
      Route{.config = {4, 2},
            .logits = Tensor::Matrix(DType::kFloat32, 1, 4, logits.data()),
            .block_size = 2,
            .out = {.ids = Tensor::Matrix(DType::kInt32, 1, 2, ids.data()),
                    .sorted_token_ids = Tensor::Vector(DType::kInt32, 4, sorted.data())}};
  RETURN_IF_ERROR(executor.Run(op, nullptr, {}));
  if (ids == std::array{3, 1} && sorted == std::array{1, 2, 0, 2}) return absl::OkStatus();
  return absl::InternalError("a test route gave a wrong answer");
}

}  // namespace

absl::Status ProbeDevices(const Executors& executors, const Watchdog::Report& overdue) {
  for (const Executor& executor : executors.all()) {
    // With no thread to be had, it runs on this one.
    std::future<absl::Status> probe = std::async(Probe, std::cref(executor));
    if (probe.wait_for(Watchdog::kDeadline) == std::future_status::timeout) {
      overdue(absl::DeadlineExceededError(absl::StrCat(
          executor.name, " has not finished a test route in ", Watchdog::kDeadline.count(), " s")));
    }
    const absl::Status status = probe.get();
    if (!status.ok())
      return {status.code(), absl::StrCat(executor.name, " has failed: ", status.message())};
  }
  return absl::OkStatus();
}

Watchdog::Watchdog(const Executors& executors, Report report)
    : thread_([this, &executors, report = std::move(report)](const std::stop_token& stop) {
        while (true) {
          std::unique_lock lock(mutex_);
          wake_.wait_for(lock, stop, kInterval, [this] { return std::exchange(alerted_, false); });
          lock.unlock();
          if (stop.stop_requested()) return;
          report(ProbeDevices(executors, report));
        }
      }) {}

void Watchdog::Alert() {
  const std::lock_guard lock(mutex_);
  alerted_ = true;
  wake_.notify_one();
}

}  // namespace moeroute::server
