#include <absl/strings/str_cat.h>
#include <absl/time/clock.h>

#include <barrier>
#include <map>
#include <thread>

#include "bench/gpu_timer.h"
#include "bench/report.h"
#include "client/lane.h"
#include "kernels/engine/tensor_memory.h"
#include "server/parts.h"
#include "tests/support/graph.h"
#include "tests/support/process.h"

namespace moeroute::bench {
namespace {

using test::OrDie;
using Samples = std::vector<double>;

constexpr int kSamples = 1000;
constexpr int kStepsASample = 10;
constexpr int kSamplesABatch = 50;
constexpr absl::Duration kLongestTiming = absl::Seconds(2);
constexpr Device kGpu = Device::Cuda(0);

struct Setup {
  std::string title;
  Device client;
  std::string devices;  // The server's.
  bool embedded = false;
  bool resident = false;
  bool pinned = false;
};

std::vector<double> Quantiles(const Samples& samples) {
  return {Quantile(samples, 0.5), Quantile(samples, 0.99), Quantile(samples, 0.999)};
}

// DeepSeek-V3's route on one stream, locally or through a lane.
class Client {
 public:
  enum class Way : uint8_t { kLocal, kStaged, kInPlace };

  Client(const Setup& setup, const std::string& address)
      : device_(setup.client),
        stream_(OrDie(kernels::NewStream(device_))),
        router_(OrDie(Router::Connect(address))),
        local_(OrDie(Router::Local().MakePlan(Prototype()))),
        plan_(OrDie(router_.MakePlan(Prototype()))),
        lane_(OrDie(Lane::Open(router_, {plan_},
                               {.max_tokens = 128, .device = device_, .pinned = setup.pinned}))) {}
  Client(const Client&) = delete;
  ~Client() { lane_.Close(); }

  void Prepare(int64_t tokens, Way way) {
    Stream stream = stream_.get();
    Route call = {.logits = OrDie(kernels::Clone(NormalLogits(tokens, 256), device_, stream))};
    expected_ = OrDie(local_.Run(call, {.stream = stream}));
    if (way == Way::kLocal) call.out = OrDie(local_.Run(call, {.stream = stream}));
    if (way == Way::kInPlace) {
      const Tensor own = OrDie(lane_.Logits(plan_, tokens));
      CHECK_OK(kernels::Copy(call.logits, own, stream));
      call.logits = own;
    }
    step_ = [this, call, way, stream] {
      outputs_ = OrDie(way == Way::kLocal ? local_.Run(call, {.stream = stream})
                                          : lane_.Run(plan_, call, stream));
    };
    if (!device_.is_cuda()) return;
    graph_.emplace(stream, [this] {
      for (int i = 0; i < kStepsASample; ++i) step_();
    });
  }

  // Microseconds a step. On a GPU each sample is the mean of one graph's steps.
  Samples Time(int batches = kSamples / kSamplesABatch) {
    Samples samples;
    const absl::Time end = absl::Now() + kLongestTiming;
    for (int batch = 0; batch < batches && absl::Now() < end; ++batch) {
      if (graph_) {
        std::ranges::copy(TimeReplays(*graph_, stream_.get(), kStepsASample, kSamplesABatch),
                          std::back_inserter(samples));
      }
      for (int i = 0; !graph_ && i < kStepsASample * kSamplesABatch; ++i) {
        const absl::Time start = absl::Now();
        step_();
        samples.push_back(absl::ToDoubleMicroseconds(absl::Now() - start));
      }
    }
    return samples;
  }

  void Check() const {
    CHECK_EQ(test::FirstDifference(Route{.out = outputs_}, Route{.out = expected_}), "");
  }

  // Keeps its stream at work.
  std::jthread Busy() {
    return std::jthread([this](const std::stop_token& stop) {
      while (!stop.stop_requested()) {
        for (int i = 0; i < 20; ++i) graph_->Launch();
        CHECK_OK(kernels::Synchronize(device_, stream_.get()));
      }
    });
  }

  const Lane& lane() const { return lane_; }

 private:
  static Route Prototype() {
    test::Random random(5);
    Route op = test::RouteFor(test::Models()[0], 0, DType::kBfloat16, random);
    op.block_size = 64;
    return op;
  }

  Device device_;
  std::shared_ptr<CUstream_st> stream_;
  Router router_;
  Plan<Route> local_;
  Plan<Route> plan_;
  Lane lane_;
  Route::Outputs expected_;
  Route::Outputs outputs_;
  std::function<void()> step_;
  std::optional<test::Graph> graph_;
};

void TimeOneLane(Report& report, const Setup& setup, const std::string& address) {
  Client client(setup, address);
  Client other(setup, address);
  other.Prepare(16, Client::Way::kLocal);
  const bool on_gpu = setup.client.is_cuda();
  std::vector<std::string> columns = {"p50", "p99", "p99.9"};
  if (on_gpu) columns.insert(columns.end(), {"busy p50", "busy p99", "busy p99.9"});
  columns.emplace_back("fallbacks");
  uint64_t fallbacks = 0;
  report.Table(
      absl::StrCat("Lane: ", setup.title, ", served on ", client.lane().stats().server_device),
      "Microseconds a step", columns);
  for (const int64_t tokens : {1, 16, 128}) {
    for (const auto& [way, name] : {std::pair(Client::Way::kLocal, "local"),
                                    {Client::Way::kStaged, "lane"},
                                    {Client::Way::kInPlace, "lane, logits in place"}}) {
      client.Prepare(tokens, way);
      std::vector<double> row = Quantiles(client.Time());
      if (on_gpu) {
        const std::jthread busy = other.Busy();
        std::ranges::copy(Quantiles(client.Time()), std::back_inserter(row));
      }
      client.Check();
      const uint64_t total = client.lane().stats().fallbacks;
      row.push_back(static_cast<double>(total - std::exchange(fallbacks, total)));
      report.Row(absl::StrCat(tokens, " tokens, ", name), row);
    }
  }
}

// Each has a thread and a stream. Gives p50, p99 and the fallbacks.
std::vector<double> TimeLanesAtOnce(const Setup& setup, const std::string& address, int count) {
  std::vector<std::unique_ptr<Client>> clients;
  for (int i = 0; i < count; ++i) {
    clients.push_back(std::make_unique<Client>(setup, address));
    clients.back()->Prepare(16, Client::Way::kInPlace);
  }
  std::vector<Samples> each(count);
  std::barrier start(count);
  std::vector<std::jthread> threads(count);
  for (int i = 0; i < count; ++i) {
    threads[i] = std::jthread([&, i] {
      start.arrive_and_wait();
      each[i] = clients[i]->Time();
    });
  }
  threads.clear();
  Samples all;
  uint64_t fallbacks = 0;
  for (int i = 0; i < count; ++i) {
    clients[i]->Check();
    all.insert(all.end(), each[i].begin(), each[i].end());
    fallbacks += clients[i]->lane().stats().fallbacks;
  }
  return {Quantile(all, 0.5), Quantile(all, 0.99), static_cast<double>(fallbacks)};
}

double FreeGpuMebibytes() {
  size_t free = 0;
  size_t total = 0;
  if (kernels::GpuCount() > 0) test::CheckCuda(cudaMemGetInfo(&free, &total));
  return static_cast<double>(free) / (1 << 20);
}

double CpuSeconds(clockid_t clock) {
  timespec time = {};
  clock_gettime(clock, &time);
  return absl::ToDoubleSeconds(absl::DurationFromTimespec(time));
}

void TimeSetup(Report& report, const Setup& setup) {
  const test::TemporaryFolder folder;
  const std::string address = "unix:" + folder.path() + "/s";
  const double free_before = FreeGpuMebibytes();
  std::unique_ptr<Server> embedded;
  std::optional<test::ServerProcess> process;
  if (setup.embedded) {
    embedded = OrDie(Server::Start({{address}, {setup.devices}, setup.resident}));
  } else {
    process.emplace(setup.devices, address, std::vector<std::string>(),
                    std::vector<std::string>(setup.resident ? 1 : 0, "--resident"));
  }
  const auto cores_during = [&](const std::function<void()>& body) {
    const auto used = [&] {
      return process ? process->CpuSeconds()
                     : CpuSeconds(CLOCK_PROCESS_CPUTIME_ID) - CpuSeconds(CLOCK_THREAD_CPUTIME_ID);
    };
    const double before = used();
    const absl::Time start = absl::Now();
    while (absl::Now() - start < absl::Milliseconds(500)) body();
    return (used() - before) / absl::ToDoubleSeconds(absl::Now() - start);
  };
  std::vector<double> row;
  {
    Client client(setup, address);
    client.Prepare(16, Client::Way::kInPlace);
    row = {cores_during([&] { client.Time(1); }), free_before - FreeGpuMebibytes()};
  }
  TimeOneLane(report, setup, address);
  for (const int lanes : {1, 8})
    std::ranges::copy(TimeLanesAtOnce(setup, address, lanes), std::back_inserter(row));
  report.Table(
      absl::StrCat("Costs: ", setup.title),
      "One busy lane; steps of 16 tokens in 1 and in 8 lanes at once",
      {"cores", "GPU MiB", "1: p50", "1: p99", "fallbacks", "8: p50", "8: p99", "8: fallbacks"});
  report.Row("server and client", row);
}

void TimeCounting(Report& report) {
  report.Table("What counting the load adds to a step in an embedded server", "p50, by tokens",
               {"1", "16", "128"});
  std::vector<Setup> setups = {{"host client", {}, "cpu"}};
  if (kernels::GpuCount() > 0)
    setups.insert(setups.end(),
                  {{"polled", kGpu, "cuda:0"}, {"resident", kGpu, "cuda:0", true, true}});
  for (const Setup& setup : setups) {
    const test::TemporaryFolder folder;
    const auto server =
        OrDie(Server::Start({{"unix:" + folder.path() + "/s"}, {setup.devices}, setup.resident}));
    // In turns and on several pairs, since lanes differ, and drift, by more than this.
    std::map<int64_t, Samples> extra;
    for (int pair = 0; pair < 6; ++pair) {
      std::array<std::optional<Client>, 2> clients;  // The second is counted.
      for (const int which : {pair % 2, 1 - pair % 2}) {
        server::Parts::Of(*server).metrics.load.Switch(which == 1);
        clients[which].emplace(setup, server->addresses()[0]);
      }
      for (const int64_t tokens : {1, 16, 128}) {
        for (auto& client : clients) client->Prepare(tokens, Client::Way::kInPlace);
        for (int turn = 0; turn < 2; ++turn) {
          extra[tokens].push_back(Quantile(clients[1]->Time(1), 0.5) -
                                  Quantile(clients[0]->Time(1), 0.5));
        }
      }
    }
    std::vector<double> row;
    row.reserve(extra.size());
    for (const auto& [tokens, samples] : extra) row.push_back(Quantile(samples, 0.5));
    report.Row(setup.title, row);
  }
}

void TimeIdleServer(Report& report) {
  constexpr int kSeconds = 2;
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

// Under MPS, only those that need it.
std::vector<Setup> Setups() {
  const std::string cpus = "cpu:0,cpu:1,cpu:2,cpu:3,cpu:4,cpu:5,cpu:6,cpu:7";
  if (kernels::GpuCount() == 0) return {{"host client", {}, cpus}};
  if (kernels::UnderMps()) {
    return {
        {"polled, under MPS", kGpu, "cuda:0"},
        {.title = "resident, under MPS", .client = kGpu, .devices = "cuda:0", .resident = true}};
  }
  std::vector<Setup> setups = {
      {"host client", {}, cpus},
      {"GPU client of a CPU server", kGpu, cpus},
      {"polled, embedded", kGpu, "cuda:0", true},
      {"resident, embedded", kGpu, "cuda:0", true, true},
      {"polled, embedded, pinned memory", kGpu, "cuda:0", true, false, true}};
  if (kernels::GpuCount() < 2) return setups;
  setups.push_back({"another GPU", kGpu, "cuda:1"});
  setups.push_back(
      {.title = "another GPU, pinned memory", .client = kGpu, .devices = "cuda:1", .pinned = true});
  return setups;
}

}  // namespace

void Lanes(Report& report) {
  for (const Setup& setup : Setups()) TimeSetup(report, setup);
  if (kernels::UnderMps()) return;
  TimeCounting(report);
  TimeIdleServer(report);
}

}  // namespace moeroute::bench
