// More messages arrive at once than gRPC's share of the server's memory holds.
#include <csignal>
#include <filesystem>
#include <future>
#include <thread>

#include "tests/service/faulty_server.h"
#include "tests/service/raw_client.h"

namespace moeroute::test {
namespace {

using enum absl::StatusCode;

void SendLongMessages(const std::stop_token& stop, const std::string& address) {
  const v1::TopkSoftmaxRequest request = LongTop1(100'000);
  while (!stop.stop_requested()) {
    transport::Link link(OrDie(transport::Address::Parse(address)), absl::Minutes(2));
    EXPECT_THAT(link.CallAsIs(&Stub::TopkSoftmax, request).status().code(),
                testing::AnyOf(kOk, kResourceExhausted, kUnavailable));
  }
}

TEST(Overload, ACallThatIsCutOffWhileItRunsIsNotTakenForRefused) {
  const TemporaryFolder folder;
  const std::string address = "unix:" + folder.path() + "/s";
  Process server({"/usr/bin/prlimit", "--as=1073741824",
                  std::filesystem::read_symlink("/proc/self/exe"), std::string(kFaultyServerFlag),
                  "--devices=cpu", "--health=0", "--listen=" + address});
  server.AwaitLine("health on ");
  const Router router = OrDie(Router::Connect(address));
  RawClient client(address);
  auto held = std::async([&] { return client.Call(&Stub::Balanced, HeldCall(60'000)); });
  server.AwaitLine("holding");
  {
    std::vector<std::jthread> senders(10);
    for (std::jthread& sender : senders) sender = std::jthread(SendLongMessages, address);
    EXPECT_THAT(held.get(), FailsWith(kUnavailable, "server at"));
  }
  EXPECT_TRUE(client.failed());

  const Route route = {.config = {2, 1}, .logits = RowOf({0, 1})};
  EXPECT_TRUE(Eventually([&] { return router.Run(route).ok(); }));
  EXPECT_EQ(server.Stop(SIGKILL), SIGKILL);  // It still holds the call.
}

}  // namespace
}  // namespace moeroute::test
