// An exchange with no experts: hidden states go out, are routed, and come back.
#include "bench/exchange.h"

#include <absl/cleanup/cleanup.h>

#include <absl/strings/str_cat.h>
#include <absl/time/clock.h>

#include <future>
#include <iostream>
#include <thread>

#include "bench/gpu_timer.h"
#include "bench/report.h"
#include "client/lane.h"
#include "kernels/engine/tensor_memory.h"
#include "server/server.h"
#include "tests/support/process.h"

namespace moeroute::bench {
namespace {

using test::OrDie;

constexpr int64_t kHiddenSize = 7168;
constexpr int kLayers = 50;

Device Ours() { return kernels::GpuCount() > 0 ? Device::Cuda(0) : Device::Cpu(); }

struct Shape {
  int passes() const { return Ours().is_cuda() && tokens <= 128 ? 200 : 5; }

  int64_t tokens = 0;
  bool routed = false;
};

// All the layers of one step: a graph on a GPU.
class Pass {
 public:
  Pass(Stream stream, std::function<void(const StepName&)> layer)
      : stream_(stream), layer_(std::move(layer)) {
    if (Ours().is_cuda()) graph_.emplace(stream, [this] { Layers(); });
  }

  void Run(int passes) const {
    for (int pass = 0; pass < passes + kWarmUps; ++pass) graph_ ? graph_->Launch() : Layers();
    CHECK_OK(kernels::Synchronize(Ours(), stream_));
  }

  // Microseconds a layer in each pass.
  std::vector<double> Time(int passes) const {
    if (graph_) return TimeReplays(*graph_, stream_, kLayers, passes);
    std::vector<double> samples;
    for (int pass = -kWarmUps; pass < passes; ++pass) {
      const absl::Time start = absl::Now();
      Layers();
      if (pass >= 0) samples.push_back(absl::ToDoubleMicroseconds(absl::Now() - start) / kLayers);
    }
    return samples;
  }

 private:
  void Layers() const {
    for (int layer = 0; layer < kLayers; ++layer) layer_({0, layer});
  }

  Stream stream_;
  std::function<void(const StepName&)> layer_;
  std::optional<test::Graph> graph_;
};

// Replies with the hidden states as they came. `meet` gives the source its ticket, and returns when
// that is ready.
void RunFfnWorker(const std::string& address, Shape shape,
                  const std::function<void(const std::string&)>& meet) {
  const Router router = OrDie(Router::Connect(address));
  test::Random random(5);
  Route prototype = test::RouteFor(test::Models()[0], 0, DType::kBfloat16, random);
  prototype.block_size = 64;
  const Plan<Route> plan = OrDie(router.MakePlan(prototype));
  const Lane lane = OrDie(Lane::Open(router, {plan},
                                     {.max_tokens = shape.tokens,
                                      .device = Ours(),
                                      .timeout = absl::Seconds(10),
                                      .sources = 1,
                                      .hidden_size = kHiddenSize}));
  const absl::Cleanup close = [&] { lane.Close(); };
  const auto stream = OrDie(kernels::NewStream(Ours()));
  Route::Outputs outputs;
  const Pass pass(stream.get(), [&](const StepName& name) {
    CHECK_OK(lane.Expect(shape.routed ? std::optional(plan) : std::nullopt, {&shape.tokens, 1},
                         name, stream.get()));
    outputs = OrDie(lane.Wait(stream.get()));
    CHECK_OK(lane.Reply(outputs.hidden_states, stream.get()));
  });
  meet(OrDie(lane.Ticket(0)));
  pass.Run(shape.passes());
  CHECK_EQ(lane.stats().missed_steps[0], 0U);
  if (!shape.routed) return;
  prototype.logits = NormalLogits(shape.tokens, 256);
  CHECK_EQ(test::FirstDifference(Route{.out = outputs},
                                 Route{.out = OrDie(Router::Local().Run(prototype))}),
           "");
}

std::vector<double> RunSource(const std::string& address, Shape shape, const std::string& ticket,
                              const std::function<void()>& ready) {
  const LaneSource source = OrDie(LaneSource::Join(OrDie(Router::Connect(address)), ticket));
  const auto stream = OrDie(kernels::NewStream(Ours()));
  const auto placed = [&](const Tensor& tensor) {
    return OrDie(kernels::Clone(tensor, Ours(), stream.get()));
  };
  test::Random random(1);
  const Tensor sent = test::NormalMatrix(random, shape.tokens, kHiddenSize, DType::kBfloat16);
  const Tensor hidden_states = placed(sent);
  const Tensor output = OrDie(kernels::Allocate(sent, Ours()));
  const Route inputs = {.logits =
                            shape.routed ? placed(NormalLogits(shape.tokens, 256)) : Tensor()};
  const Pass pass(stream.get(), [&](const StepName& name) {
    CHECK_OK(source.Submit(inputs, hidden_states, name, stream.get()));
    CHECK_OK(source.Receive(output, stream.get()));
  });
  ready();
  std::vector<double> samples = pass.Time(shape.passes());
  CHECK_OK(source.Check(stream.get()));
  source.Close();
  const Tensor received = OrDie(kernels::Clone(output, Device::Cpu(), stream.get()));
  CHECK_EQ(std::memcmp(received.data, sent.data, sent.span_bytes()), 0);
  return samples;
}

// Without MPS two processes would take turns on a GPU.
bool BetweenProcesses() { return !Ours().is_cuda() || kernels::UnderMps(); }

std::vector<double> TimeExchange(const std::string& address, Shape shape) {
  if (BetweenProcesses()) {
    test::Process worker({"/proc/self/exe", std::string(kFfnWorkerFlag), address,
                          absl::StrCat(shape.tokens), shape.routed ? "1" : "0"});
    std::vector<double> samples = RunSource(address, shape, worker.AwaitLine("ticket "), [] {});
    CHECK_EQ(worker.Stop(0), 0);
    return samples;
  }
  // Setting the source up would wait for a kernel of this process that waits for it.
  std::promise<std::string> ticket;
  std::promise<void> ready;
  const std::jthread worker(RunFfnWorker, address, shape, [&](const std::string& made) {
    ticket.set_value(made);
    ready.get_future().wait();
  });
  return RunSource(address, shape, ticket.get_future().get(), [&] { ready.set_value(); });
}

}  // namespace

void BeFfnWorker(std::span<char*> arguments) {
  RunFfnWorker(arguments[0], {std::stoll(arguments[1]), *arguments[2] == '1'},
               [](const std::string& ticket) {
                 std::cout << "ticket " << ticket << '\n' << std::flush;
               });
}

void Exchange(Report& report) {
  const test::TemporaryFolder folder;
  const std::string address = "unix:" + folder.path() + "/s";
  std::optional<test::ServerProcess> server;
  std::unique_ptr<Server> embedded;
  if (BetweenProcesses()) {
    server.emplace(Ours().ToString(), address);
  } else {
    embedded = OrDie(Server::Start({{address}, {Ours().ToString()}}));
  }
  report.Table(absl::StrCat("Exchange on ", Ours().ToString(), ", between ",
                            BetweenProcesses() ? "processes" : "streams of one process"),
               "Microseconds out and back", {"routed p50", "p99", "carried only p50", "p99"});
  for (const int64_t tokens : {1, 16, 128, 2048}) {
    std::vector<double> row;
    for (const bool routed : {true, false}) {
      const std::vector<double> samples = TimeExchange(address, {tokens, routed});
      row.insert(row.end(), {Quantile(samples, 0.5), Quantile(samples, 0.99)});
    }
    report.Row(absl::StrCat(tokens, " tokens"), row);
  }
}

}  // namespace moeroute::bench
