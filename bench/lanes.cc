#include <absl/strings/str_cat.h>
#include <absl/time/clock.h>

#include "bench/gpu_timer.h"
#include "bench/report.h"
#include "client/lane.h"
#include "kernels/engine/tensor_memory.h"
#include "server/server.h"
#include "tests/support/graph.h"
#include "tests/support/process.h"

namespace moeroute::bench {
namespace {

using test::OrDie;

constexpr int kSamples = 2000;
constexpr int kStepsAGraph = 10;

// Microseconds a step. On a GPU each sample is the mean of one graph's steps.
std::vector<double> Sample(Device device, Stream stream, const std::function<void()>& step) {
  if (device.is_cuda()) {
    const test::Graph graph(stream, [&] {
      for (int i = 0; i < kStepsAGraph; ++i) step();
    });
    return TimeReplays(graph, stream, kStepsAGraph, kSamples);
  }
  std::vector<double> samples(size_t{kStepsAGraph} * kSamples);
  for (double& sample : samples) {
    const absl::Time start = absl::Now();
    step();
    sample = absl::ToDoubleMicroseconds(absl::Now() - start);
  }
  return samples;
}

void TimeLane(Report& report, const std::string& title, const std::string& address, Device device) {
  const Router router = OrDie(Router::Connect(address));
  const auto owned_stream = OrDie(kernels::NewStream(device));
  Stream stream = owned_stream.get();
  test::Random random(5);
  Route op = test::RouteFor(test::Models()[0], 0, DType::kBfloat16, random);
  op.block_size = 64;
  const Plan<Route> local = OrDie(Router::Local().MakePlan(op));
  const Plan<Route> plan = OrDie(router.MakePlan(op));
  const Lane lane = OrDie(Lane::Open(router, {plan}, {128, device, absl::Seconds(1)}));
  report.Table(absl::StrCat("Lane: ", title, ", served on ", lane.stats().server_device.ToString()),
               "Microseconds a step", {"p50", "p99", "p99.9"});
  for (const int64_t tokens : {1, 16, 128}) {
    const Route ordinary = {.logits =
                                OrDie(kernels::Clone(NormalLogits(tokens, 256), device, stream))};
    const Route in_place = {.logits = OrDie(lane.Logits(plan, tokens))};
    Route call = ordinary;
    call.out = OrDie(local.Run(call, {.stream = stream}));
    Route::Outputs outputs = call.out;
    const auto add = [&](const char* name,
                         const std::function<absl::StatusOr<Route::Outputs>()>& step) {
      const std::vector<double> samples = Sample(device, stream, [&] { outputs = OrDie(step()); });
      CHECK_EQ(test::FirstDifference(Route{.out = outputs}, Route{.out = call.out}), "");
      report.Row(absl::StrCat(tokens, " tokens, ", name),
                 {Quantile(samples, 0.5), Quantile(samples, 0.99), Quantile(samples, 0.999)});
    };
    add("local", [&] { return local.Run(call, {.stream = stream}); });
    add("lane", [&] { return lane.Run(plan, ordinary, stream); });
    // The steps above have left the logits there.
    add("lane, logits in place", [&] { return lane.Run(plan, in_place, stream); });
  }
  CHECK_EQ(lane.stats().fallbacks, 0U);
}

void TimeIdleServer(Report& report) {
  constexpr int kSeconds = 3;
  const test::ServerProcess server("cpu");
  const Router router = OrDie(Router::Connect(server.unix_address));
  const Plan<Route> plan =
      OrDie(router.MakePlan(Route{.config = {256, 8}, .logits = NormalLogits(0, 256)}));
  report.Table("A server with an idle lane", "", {"% CPU"});
  for (const int milliseconds : {5, 1}) {
    const Lane lane = OrDie(Lane::Open(router, {plan}, {1, {}, absl::Milliseconds(milliseconds)}));
    const double before = server.CpuSeconds();
    absl::SleepFor(absl::Seconds(kSeconds));
    report.Row(absl::StrCat("time-out of ", milliseconds, " ms"),
               {100 * (server.CpuSeconds() - before) / kSeconds});
  }
}

}  // namespace

void Lanes(Report& report) {
  TimeLane(report, "host client", test::ServerProcess("cpu").unix_address, Device::Cpu());
  TimeIdleServer(report);
  if (kernels::GpuCount() == 0) return;
  TimeLane(report, "GPU client", test::ServerProcess("cuda:0").unix_address, Device::Cuda(0));
  const test::TemporaryFolder folder;
  const auto embedded = OrDie(Server::Start({{"unix:" + folder.path() + "/s"}, {"cuda:0"}}));
  TimeLane(report, "GPU client, embedded server", embedded->addresses()[0], Device::Cuda(0));
}

}  // namespace moeroute::bench
