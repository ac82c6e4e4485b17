// What happens when a client or a server dies, stalls or forks.
#include <sys/wait.h>

#include <csignal>
#include <filesystem>
#include <thread>

#include "client/shared_memory.h"
#include "kernels/engine/tensor_memory.h"
#include "server/server.h"
#include "tests/service/doomed_client.h"
#include "tests/service/raw_client.h"
#include "transport/wire_limits.h"

namespace moeroute::test {
namespace {

using enum absl::StatusCode;

TopkSoftmax Top1() { return {.gating_output = RowOf({0, 1}), .topk = 1}; }

void KillAClient(const ServerProcess& server, const std::string& memory,
                 const std::function<void()>& while_alive) {
  Process client({"/proc/self/exe", std::string(kDoomedClientFlag), server.unix_address, memory});
  client.AwaitLine("ready");
  while_alive();
  client.Stop(SIGKILL);
}

TEST(Sessions, DeadClientsLeaveNothingBehindAndDisturbNobody) {
  const ServerProcess server("cpu");
  RawClient bystander(server.unix_address);
  const int descriptors = server.OpenDescriptors();
  const std::jthread calls([&](const std::stop_token& stop) {
    for (; !stop.stop_requested(); absl::SleepFor(absl::Milliseconds(1))) {
      EXPECT_EQ(OrDie(bystander.Ids(InlineTop1())), Values{1});
    }
  });
  for (int round = 0; round < 100; ++round) {
    const bool shares = round % 4 != 0;
    KillAClient(server, shares ? "host" : "none",
                [&] { EXPECT_GE(server.MappedMemfds(), shares); });
  }
  EXPECT_TRUE(Eventually([&] { return server.MappedMemfds() == 0; }));
  EXPECT_TRUE(Eventually([&] { return server.OpenDescriptors() <= descriptors; }));
}

TEST(Sessions, ADeadClientsGpuMemoryIsFreed) {
  SKIP_WITHOUT_GPUS(1);
  const ServerProcess server("cuda:0");
  const auto used_mebibytes = [] {
    size_t free = 0;
    size_t total = 0;
    CHECK_EQ(cudaMemGetInfo(&free, &total), cudaSuccess);
    return (total - free) >> 20;
  };
  ASSERT_OK(OrDie(Router::Connect(server.unix_address)).Run(Top1()));
  const size_t baseline = used_mebibytes();
  for (const char* memory : {"ipc", "vmm", "ipc", "vmm"}) {
    KillAClient(server, memory, [&] { EXPECT_GE(used_mebibytes(), baseline + 64); });
    EXPECT_TRUE(Eventually([&] { return used_mebibytes() < baseline + 32; })) << memory;
  }
}

TEST(Sessions, AClientFreesMemoryOnlyAfterTheServerHasUnmappedIt) {
  const ServerProcess server("cpu");
  const Router router = OrDie(Router::Connect(server.unix_address));
  ASSERT_OK(
      router.Run(TopkSoftmax{.gating_output = OrDie(AllocateShared(RowOf({0, 1}))), .topk = 1}));
  EXPECT_GT(server.MappedMemfds(), 0);
  router.Close();
  EXPECT_EQ(server.MappedMemfds(), 0);
  EXPECT_THAT(router.Run(Top1()), FailsWith(kFailedPrecondition, "the router has been closed"));
}

TEST(Sessions, ExportedGpuMemoryOutlivesATimeOutUntilTheServerLetsGo) {
  SKIP_WITHOUT_GPUS(1);
  ServerProcess server("cuda:0");
  const Router router = OrDie(Router::Connect(server.unix_address, {.timeout = absl::Seconds(2)}));
  TopkSoftmax op = std::get<TopkSoftmax>(CopiedTo(kGpu, Top1()));
  const std::weak_ptr<void> memory = op.gating_output.owner;
  ASSERT_OK(router.Run(op));
  server.Freeze();
  EXPECT_THAT(router.Run(std::exchange(op, {})), FailsWith(kDeadlineExceeded, "server at unix:"));
  EXPECT_FALSE(memory.expired());
  server.Thaw();
  EXPECT_TRUE(Eventually([&] { return router.Run(Top1()).ok() && memory.expired(); }));
}

TEST(Sessions, AStalledServerGivesATimeOutAndThenServesAgain) {
  ServerProcess server("cpu");
  const Router router = OrDie(Router::Connect(server.unix_address, {.timeout = absl::Seconds(1)}));
  ASSERT_OK(router.Run(Top1()));
  server.Freeze();
  EXPECT_THAT(router.Run(Top1()), FailsWith(kDeadlineExceeded, "server at " + server.unix_address));
  server.Thaw();
  EXPECT_TRUE(Eventually([&] { return router.Run(Top1()).ok(); }));
}

TEST(Sessions, DroppedPlansAreReleasedBeforeTheNextIsMade) {
  const ServerProcess server("cpu");
  const Router router = OrDie(Router::Connect(server.unix_address));
  for (int round = 0; round < 2; ++round) {
    std::vector<Plan<TopkSoftmax>> plans;
    while (plans.size() < transport::kSessionLimits.plans.count)
      plans.push_back(OrDie(router.MakePlan(Top1())));
    EXPECT_THAT(router.MakePlan(Top1()), FailsWith(kResourceExhausted, "1024 plans"));
  }
}

TEST(Sessions, APathsControlCharactersAreSpeltOut) {
  const TemporaryFolder folder;
  const std::string path = folder.path() + "/\n\x1b\u009b\u00e9";
  const auto spelt_out = testing::HasSubstr("/\\n\\x1b\\xc2\\x9b\u00e9");
  EXPECT_THAT(Router::Connect("unix:" + path).status().message(), spelt_out);
  EXPECT_THAT(RouterConfig::FromFile(path).status().message(), spelt_out);
  const auto server = OrDie(Server::Start({{"unix:" + path}, {"cpu"}}));
  EXPECT_THAT(Server::Start({{"unix:" + path}, {"cpu"}}).status().message(), spelt_out);
}

TEST(Sessions, RoutersAndPlansGoOnAfterTheServerRestarts) {
  const TemporaryFolder folder;
  const std::string address = "unix:" + folder.path() + "/s";
  EXPECT_THAT(Router::Connect(address), FailsWith(kUnavailable, "server at " + address));
  ServerProcess first("cpu", address);
  const Router router = OrDie(Router::Connect(address));
  const auto plan = OrDie(router.MakePlan(
      TopkSoftmax{.gating_output = RowOf({0, 0, 0}), .bias = VectorOf({0, 1, 0}), .topk = 1}));
  ASSERT_OK(plan.Update({.bias = VectorOf({0, 0, 1})}));
  first.Stop(SIGKILL);
  EXPECT_THAT(router.Run(Top1()), FailsWith(kUnavailable, "server at " + address));
  const ServerProcess second("cpu", address);
  EXPECT_EQ(ValuesOf(OrDie(plan.Run({.gating_output = RowOf({0, 0, 0})})).ids), Values{2});
}

TEST(Sessions, AForkedChildIsRefusedAndLeavesItsParentAlone) {
  const ServerProcess server("cpu");
  const Router router = OrDie(Router::Connect(server.unix_address));
  ASSERT_OK(router.Run(Top1()));
  const int mapped = server.MappedMemfds();
  const pid_t child = fork();
  if (child == 0) {
    const bool refused = absl::IsFailedPrecondition(router.Run(Top1()).status());
    router.Close();
    _exit(refused ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
  EXPECT_EQ(server.MappedMemfds(), mapped);
  EXPECT_OK(router.Run(Top1()));
}

TEST(Sessions, ALiveSocketIsNotTakenAndAStoppedServerLeavesNone) {
  const TemporaryFolder folder;
  const std::string address = "unix:" + folder.path() + "/s";
  ServerProcess server("cpu", address);
  EXPECT_THAT(Server::Start({{address}, {"cpu"}}), FailsWith(kAlreadyExists, folder.path()));
  EXPECT_OK(OrDie(Router::Connect(address)).Run(Top1()));
  EXPECT_EQ(server.Stop(SIGTERM), 0);
  EXPECT_TRUE(std::filesystem::is_empty(folder.path()));
}

TEST(Sessions, ThreadsShareOneRouter) {
  const ServerProcess server("cpu");
  const Router router = OrDie(Router::Connect(server.unix_address));
  std::vector<std::jthread> threads(8);
  for (int id = 0; std::jthread& thread : threads) {
    thread = std::jthread([&router, best = id++] {
      Values row(8);
      row[best] = 1;
      for (int call = 0; call < 100; ++call) {
        EXPECT_EQ(At(OrDie(router.Run(TopkSoftmax{.gating_output = RowOf(row), .topk = 1})).ids, 0),
                  best);
      }
    });
  }
}

}  // namespace
}  // namespace moeroute::test
