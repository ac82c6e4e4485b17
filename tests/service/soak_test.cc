// ./run soak runs this at its full length.
#include <absl/strings/numbers.h>
#include <absl/time/clock.h>

#include <csignal>
#include <thread>

#include "tests/service/doomed_client.h"
#include "tests/service/mixed_client.h"
#include "tests/service/raw_client.h"
#include "tests/support/graph.h"

namespace moeroute::test {
namespace {

int Calls() {
  int calls = 5000;
  if (const char* text = std::getenv("MOEROUTE_SOAK_CALLS")) {
    QCHECK(absl::SimpleAtoi(text, &calls)) << "CALLS must be a number, got " << text;
  }
  return calls;
}

// Returns how many others were killed meanwhile.
int Soak(const ServerProcess& server, Device device, int calls, int client_count = 64) {
  std::atomic<int> left = calls;
  std::atomic<int> right = 0;
  std::vector<std::jthread> clients;
  clients.reserve(client_count);
  for (int seed = 0; seed < client_count; ++seed) {
    clients.emplace_back([&, seed] {
      MixedClient client(server.unix_address, server.tcp_address,
                         seed % 8 == 0 ? device : Device::Cpu(), seed);
      while (left-- > 0) {
        ASSERT_EQ(client.Call(), "");
        ++right;
      }
    });
  }
  int killed = 0;
  for (Random random(calls); left > 0 && !testing::Test::HasFailure(); ++killed) {
    Process victim({"/proc/self/exe", std::string(kDoomedClientFlag), server.unix_address,
                    server.tcp_address});
    if (random() % 4 != 0) victim.AwaitLine("ready");
    absl::SleepFor(absl::Milliseconds(random() % 200));
    EXPECT_EQ(victim.Stop(SIGKILL), SIGKILL);
  }
  clients.clear();
  EXPECT_EQ(right, calls);
  return killed;
}

TEST(Soak, NoAnswerIsWrongOrLostAndEverythingIsFreed) {
  const Device device = kernels::GpuCount() > 0 ? kGpu : Device::Cpu();
  if (kernels::UnderMps()) GTEST_SKIP() << "needs processes that may be killed: not under MPS";
  const int calls = Calls();
  const ServerProcess server(device.ToString());
  const auto used_gpu_mebibytes = [&] {
    size_t free = 0;
    size_t total = 0;
    if (device.is_cuda()) CheckCuda(cudaMemGetInfo(&free, &total));
    return static_cast<double>((total - free) >> 20);
  };

  // Once it has answered, the listener's thread has opened its spare descriptor.
  const RawClient bystander(server.unix_address);
  const int idle_descriptors = server.OpenDescriptors();
  const auto settle = [&] {
    EXPECT_TRUE(Eventually([&] {
      return server.MappedMemfds() == 0 && server.OpenDescriptors() <= idle_descriptors;
    })) << server.OpenDescriptors()
        << " descriptors, from " << idle_descriptors;
  };
  // A first round makes the threads, pools and tables that a server keeps.
  Soak(server, device, 2000);
  settle();
  const double memory = server.ResidentMebibytes();
  const double gpu_memory = used_gpu_mebibytes();

  const int killed = Soak(server, device, calls);
  settle();
  constexpr double kSlack = 16;
  EXPECT_TRUE(Eventually([&] { return server.ResidentMebibytes() < memory + kSlack; }));
  EXPECT_TRUE(Eventually([&] { return used_gpu_mebibytes() < gpu_memory + kSlack; }));
  absl::PrintF(
      "%d calls, %d clients killed; descriptors %d then %d; MiB %.0f then %.0f, on the GPU %.0f "
      "then %.0f\n",
      calls, killed, idle_descriptors, server.OpenDescriptors(), memory, server.ResidentMebibytes(),
      gpu_memory, used_gpu_mebibytes());
}

TEST(Soak, AServerThatIsShortOfDescriptorsAndMemoryOnlyRefuses) {
  // The package's test gives a MOEROUTE_SERVER that starts a container with the same limits.
  std::vector<std::string> limits = {"--nofile=512", "--as=1073741824"};
  if (std::getenv("MOEROUTE_SERVER_IS_LIMITED") != nullptr) limits.clear();
  ServerProcess server("cpu", "", {}, {}, limits);
  std::atomic<int> sessions_refused = 0;
  std::atomic<int> calls_refused = 0;
  const auto take_every_session = [&](const std::stop_token& stop) {
    do {
      std::vector<absl::StatusOr<Router>> routers;
      while (routers.emplace_back(Router::Connect(server.unix_address)).ok()) continue;
      EXPECT_THAT(routers.back(), FailsWith(absl::StatusCode::kResourceExhausted, ""));
      ++sessions_refused;
      routers.clear();
      absl::SleepFor(absl::Milliseconds(300));
    } while (!stop.stop_requested());
  };
  const auto send_large_calls = [&](const std::stop_token& stop) {
    RawClient client(server.tcp_address);
    for (int64_t turn = 0; turn < 4 || !stop.stop_requested(); ++turn) {
      const int64_t rows = std::array{200'000, 5'000, 50'000, 100'000}[turn % 4];
      const absl::StatusOr<Values> ids = client.Ids(LongTop1(rows));
      if (absl::IsResourceExhausted(ids.status())) {
        ++calls_refused;
      } else {
        ASSERT_OK(ids);
        EXPECT_TRUE(*ids == Values(rows, 0));
      }
    }
  };
  {
    std::vector<std::jthread> hogs(4);
    for (std::jthread& hog : hogs) hog = std::jthread(send_large_calls);
    hogs.emplace_back(take_every_session);
    Soak(server, Device::Cpu(), Calls(), 48);  // With the others, fewer than its 64 threads.
  }
  EXPECT_GT(calls_refused, 0);
  EXPECT_EQ(server.Stop(SIGTERM), 0);
  absl::PrintF("%d sessions and %d large calls refused\n", sessions_refused.load(),
               calls_refused.load());
}

}  // namespace
}  // namespace moeroute::test
