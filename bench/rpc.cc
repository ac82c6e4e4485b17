#include <absl/time/clock.h>
#include <grpcpp/create_channel.h>

#include "bench/report.h"
#include "client/shared_memory.h"
#include "kernels/cuda/runtime.h"
#include "kernels/engine/tensor_memory.h"
#include "proto/routing.grpc.pb.h"
#include "tests/support/calls.h"
#include "tests/support/process.h"

namespace moeroute::bench {
namespace {

using test::Operator;
using test::OrDie;

struct Timed {
  std::string name;
  std::function<void()> call;
  std::vector<double> samples;
};

Operator InSharedMemory(Device device, const Operator& op) {
  return test::WithTensors(op, [device](const kernels::Field& field) {
    Tensor shared = OrDie(AllocateShared(kernels::DenseAt(field.tensor(), nullptr, device)));
    CHECK_OK(kernels::Copy(field.tensor(), shared, nullptr));
    return shared;
  });
}

Timed Routing(const std::string& name, const std::string& address, Operator op,
              const Operator& expected) {
  const Router router = OrDie(Router::Connect(address));
  for (const kernels::Field& field : kernels::FieldsOf(op).GivenTensors()) {
    if (field.role != kernels::Role::kOutput) continue;
    const std::string poison(field.tensor().span_bytes(), '\x7F');
    CHECK_OK(kernels::Copy(kernels::DenseAt(field.tensor(), const_cast<char*>(poison.data()), {}),
                           field.tensor(), nullptr));
  }
  CHECK_OK(test::RunOn(router, op));
  CHECK_EQ(test::FirstDifference(op, expected), "");
  return {name, [router, op]() mutable { CHECK_OK(test::RunOn(router, op)); }};
}

Timed EmptyCall(const std::string& address) {
  const std::shared_ptr stub =
      v1::Routing::NewStub(grpc::CreateChannel(address, grpc::InsecureChannelCredentials()));
  return {"an empty gRPC call (ListDevices)", [stub] {
            grpc::ClientContext context;
            v1::ListDevicesResponse response;
            CHECK(stub->ListDevices(&context, {}, &response).ok());
          }};
}

void Latencies(const test::ServerProcess& server, bool gpu, Report& report) {
  const auto expected = [] {
    test::Random random(4);
    Route op = test::RouteFor(test::Models()[0], 16, DType::kBfloat16, random);
    op.block_size = 64;
    op.out = OrDie(Router::Local().Run(op));
    return Operator(op);
  }();
  const std::string& socket = server.unix_address;
  const Device cpu;
  std::vector<Timed> ways = {
      EmptyCall(socket),
      Routing("shared host memory, by handle", socket, InSharedMemory(cpu, expected), expected),
      Routing("ordinary host memory, staged", socket, test::CopiedTo(cpu, expected), expected),
      Routing("inline, over loopback TCP", server.tcp_address, test::CopiedTo(cpu, expected),
              expected)};
  if (gpu) {
    ways.push_back(
        Routing("CUDA IPC handle", socket, test::CopiedTo(Device::Cuda(0), expected), expected));
    ways.push_back(Routing("CUDA VMM descriptor", socket, InSharedMemory(Device::Cuda(0), expected),
                           expected));
  }
  // In turns, so that a change in the machine's load falls on all alike.
  for (int turn = 0; turn < 20; ++turn) {
    for (Timed& way : ways) {
      for (int call = 0; call < 100; ++call) {
        const absl::Time start = absl::Now();
        way.call();
        way.samples.push_back(absl::ToDoubleMicroseconds(absl::Now() - start));
      }
    }
  }
  report.Table(
      absl::StrCat("RPC: DeepSeek-V3's route of 16 tokens, ", gpu ? "GPU" : "CPU", " server"),
      "Microseconds a call", {"p50", "p99", "x empty"});
  for (const Timed& way : ways) {
    const double median = Quantile(way.samples, 0.5);
    report.Row(way.name,
               {median, Quantile(way.samples, 0.99), median / Quantile(ways[0].samples, 0.5)});
  }
}

}  // namespace

void Rpcs(Report& report) {
  constexpr int kIdleSeconds = 3;
  std::vector<std::pair<std::string, std::vector<double>>> idle;
  for (const bool gpu : {false, true}) {
    if (gpu && kernels::GpuCount() == 0) continue;
    const test::ServerProcess server(gpu ? "cuda:0" : "cpu");
    Latencies(server, gpu, report);
    const double before = server.CpuSeconds();
    absl::SleepFor(absl::Seconds(kIdleSeconds));
    idle.push_back(
        {gpu ? "GPU server, CUDA's own memory included" : "CPU server",
         {server.ResidentMebibytes(), 100 * (server.CpuSeconds() - before) / kIdleSeconds}});
  }
  report.Table("An idle server, after those calls", "", {"RSS MiB", "% CPU"});
  for (const auto& [name, values] : idle) report.Row(name, values);
}

}  // namespace moeroute::bench
