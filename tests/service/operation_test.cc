// Quotas, deadlines, stalled clients, stopping, and a device that fails.
#include <grpcpp/create_channel.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <sys/wait.h>

#include <csignal>
#include <filesystem>
#include <fstream>
#include <future>

#include "client/dropped_plans.h"
#include "memory/descriptor_socket.h"
#include "memory/host.h"
#include "proto/health.grpc.pb.h"
#include "server/parts.h"
#include "tests/service/faulty_server.h"
#include "tests/service/raw_client.h"
#include "tests/support/oversize.h"

namespace moeroute::test {
namespace {

using enum absl::StatusCode;
using grpc::health::v1::HealthCheckResponse;

class Operation : public testing::Test {
 protected:
  // Returns once the server is running them all.
  void Hold(RawClient& client, uint64_t calls, int milliseconds, bool in_session = true) {
    v1::BalancedRequest request = HeldCall(milliseconds);
    if (in_session) request.mutable_call()->set_session_token(client.token());
    for (uint64_t i = 0; i < calls; ++i) {
      held_.push_back(std::async(
          [&client, request] { return client.CallAsIs(&Stub::Balanced, request).status(); }));
      server_.AwaitLine("holding");
    }
  }

  void ExpectAllAnswered() {
    for (std::future<absl::Status>& call : held_) EXPECT_OK(call.get());
  }

  HealthCheckResponse::ServingStatus health() const {
    grpc::ClientContext context;
    HealthCheckResponse response;
    grpc::health::v1::Health::NewStub(
        grpc::CreateChannel(health_, grpc::InsecureChannelCredentials()))
        ->Check(&context, {}, &response);
    return response.status();
  }

  TemporaryFolder folder_;
  const std::string address_ = "unix:" + folder_.path() + "/s";
  Process server_{{"/proc/self/exe", std::string(kFaultyServerFlag), "--devices=cpu", "--health=0",
                   "--listen=" + address_}};
  const std::string health_ = server_.AwaitLine("health on ");
  RawClient client_{address_};
  RawClient other_{address_};
  std::vector<std::future<absl::Status>> held_;
};

TEST_F(Operation, ASessionsCallsInFlightAreLimitedAndHoldUpNoOther) {
  Hold(client_, transport::kSessionLimits.calls.count, 60'000);
  v1::TopkSoftmaxRequest request = InlineTop1();
  request.mutable_call()->set_session_token(client_.token());
  EXPECT_THAT(client_.Ids(request),
              FailsWith(kResourceExhausted, "a session must have at most 64 calls in flight"));
  EXPECT_OK(other_.CallAsIs(&Stub::Balanced, LettingGoCall()));
  ExpectAllAnswered();
  EXPECT_OK(client_.Ids(request));
}

TEST_F(Operation, ARefusedRegistrationLeavesNoDescriptorBehind) {
  const memory::Shareable block = OrDie(memory::CreateHost(8));
  Hold(client_, transport::kSessionLimits.calls.count, 60'000);
  for (uint64_t count = 0; count <= transport::kSessionLimits.descriptors.count; ++count)
    EXPECT_THAT(client_.Register(block.descriptor, 8), FailsWith(kResourceExhausted, "in flight"));
  EXPECT_OK(other_.CallAsIs(&Stub::Balanced, LettingGoCall()));
  ExpectAllAnswered();
  EXPECT_OK(client_.Register(block.descriptor, 8));
}

TEST_F(Operation, APlanThatIsDroppedWhileTheServerIsBusyIsReleasedLater) {
  Random random(0);
  v1::ReleasePlanRequest release;
  release.set_session_token(client_.token());
  release.set_plan_id(OrDie(client_.CreatePlan(RouteFor(Models()[0], 1, DType::kFloat32, random))));
  Hold(client_, transport::kSessionLimits.calls.count, 60'000);
  client::DroppedPlans dropped(client_);
  dropped.Add(release.plan_id());
  absl::SleepFor(absl::Milliseconds(100));
  EXPECT_OK(other_.CallAsIs(&Stub::Balanced, LettingGoCall()));
  ExpectAllAnswered();
  EXPECT_OK(dropped.Await());
  EXPECT_THAT(client_.CallAsIs(&Stub::ReleasePlan, release), FailsWith(kNotFound, "plan_id"));
}

TEST_F(Operation, AllCallsInFlightAreLimited) {
  Hold(client_, transport::kServerLimits.calls.count, 60'000, /*in_session=*/false);
  EXPECT_THAT(other_.Ids(InlineTop1()),
              FailsWith(kResourceExhausted, "the server must have at most 256 calls in flight"));
  EXPECT_OK(other_.CallAsIs(&Stub::GetActivity, v1::GetActivityRequest()));
  server_.Stop(SIGKILL);
}

TEST_F(Operation, SigtermAnswersEveryAcceptedCall) {
  Hold(client_, 8, 1000);
  EXPECT_EQ(server_.Stop(SIGTERM), 0);
  ExpectAllAnswered();
}

TEST_F(Operation, AfterAStickyErrorTheServerTurnsUnhealthyAndExitsNonZero) {
  EXPECT_EQ(health(), HealthCheckResponse::SERVING);
  Hold(other_, 1, 1500);  // It keeps the server draining.
  EXPECT_THAT(client_.CallAsIs(&Stub::Balanced, BreakingCall()),
              FailsWith(kInternal, "illegal memory access"));
  EXPECT_TRUE(Eventually([&] { return health() == HealthCheckResponse::NOT_SERVING; }));
  EXPECT_THAT(server_.AwaitLine("cpu:0 has failed: "), testing::HasSubstr("illegal memory access"));
  EXPECT_EQ(server_.Stop(0), W_EXITCODE(1, 0));
}

TEST_F(Operation, TheServerIsUnhealthyForAsLongAsADeviceHangs) {
  EXPECT_THAT(client_.CallAsIs(&Stub::Balanced, HangingCall()), FailsWith(kInternal, "timed out"));
  EXPECT_TRUE(Eventually([&] { return health() == HealthCheckResponse::NOT_SERVING; }));
  EXPECT_EQ(server_.AwaitLine("cpu:0 has not finished a test route in "), "5 s");
  EXPECT_OK(other_.CallAsIs(&Stub::Balanced, LettingGoCall()));
  EXPECT_TRUE(Eventually([&] { return health() == HealthCheckResponse::SERVING; }));
}

TEST_F(Operation, AClientThatStopsReadingOrWritingDelaysNobody) {
  const memory::Descriptor deaf = OrDie(memory::Connect(folder_.path() + "/s.session"));
  for (int i = 0; i < 10'000; ++i) memory::Send(deaf, "not a ticket").IgnoreError();
  const memory::Descriptor mute(socket(AF_UNIX, SOCK_STREAM, 0));
  sockaddr_un path = {.sun_family = AF_UNIX};
  (folder_.path() + "/s").copy(path.sun_path, sizeof(path.sun_path));
  ASSERT_EQ(connect(mute.get(), reinterpret_cast<sockaddr*>(&path), sizeof(path)), 0);
  ASSERT_OK(memory::Send(mute, "PRI * HT"));
  RawClient newcomer(address_);
  const memory::Shareable block = OrDie(memory::CreateHost(8));
  EXPECT_OK(newcomer.Ids(newcomer.Top1(OrDie(newcomer.Register(block.descriptor, 8)), 0, 1, 2)));
  EXPECT_EQ(server_.Stop(SIGTERM), 0);
}

TEST(Limits, ARequestTenTimesPastEachIsRefusedUnderAMemoryCap) {
  const ServerProcess server("cpu");
  server.CapMemory(transport::kGiB);
  ForEachOversizeRequest(server.unix_address, [](const std::string& refusal,
                                                 absl::FunctionRef<absl::Status()> send) {
    EXPECT_THAT(send(), testing::AnyOf(IsInvalid(refusal), FailsWith(kResourceExhausted, refusal)));
  });
  EXPECT_OK(RawClient(server.unix_address).Ids(InlineTop1()));
}

constexpr uint64_t kMiB = 1 << 20;

struct Cgroup {
  const char* membership;
  const char* folder;  // Of the one that has the limit.
  bool is_second_version;
};

// It has 800 MiB, of which 200 are taken.
class InAContainer : public testing::TestWithParam<Cgroup> {
 protected:
  std::string WriteFiles() const {
    const auto& [membership, name, is_second] = GetParam();
    const std::string folder = cgroups_.path() + name;
    std::filesystem::create_directories(folder);
    std::ofstream(folder + (is_second ? "/memory.max" : "/memory.limit_in_bytes")) << 800 * kMiB;
    std::ofstream(folder + "/memory.stat")
        << "file 999999999\n"
        << (is_second ? "anon " : "total_rss ") << 150 * kMiB
        << (is_second ? "\nshmem " : "\ntotal_shmem ") << 50 * kMiB;
    std::ofstream(cgroups_.path() + "/own") << "3:cpu:/elsewhere\n" << membership << "\n";
    return cgroups_.path() + "/own";
  }

  const TemporaryFolder cgroups_;
  server::MemoryRoom room_{cgroups_.path(), WriteFiles()};
};

INSTANTIATE_TEST_SUITE_P(, InAContainer,
                         testing::Values(Cgroup{"0::/", "", true},
                                         Cgroup{"0::/pod/server", "/pod", true},
                                         Cgroup{"4:memory:/not/mounted", "/memory", false},
                                         Cgroup{"4:memory:/a/b", "/memory/a/b", false}));

TEST_P(InAContainer, MemoryIsSetAsideWithinItsLimit) {
  EXPECT_EQ(room_.Limit(), 800 * kMiB);
  std::shared_ptr<void> first = OrDie(room_.SetAside(150 * kMiB));
  EXPECT_THAT(room_.SetAside(101 * kMiB),
              FailsWith(kResourceExhausted, "at most the 104857600 bytes"));
  first = nullptr;
  EXPECT_OK(room_.SetAside(250 * kMiB));
}

TEST_P(InAContainer, OnlyPagesThatNobodyHasTouchedAreItsToPayFor) {
  const std::shared_ptr<void> others = OrDie(room_.SetAside(246 * kMiB));
  const memory::Descriptor sparse(memfd_create("sparse", MFD_CLOEXEC));
  ASSERT_EQ(ftruncate(sparse.get(), 8 * kMiB), 0);
  EXPECT_THAT(room_.Populate(sparse.get(), 8 * kMiB), FailsWith(kResourceExhausted, "got 8388608"));
  EXPECT_OK(room_.Populate(sparse.get(), 4 * kMiB));
  EXPECT_OK(room_.Populate(sparse.get(), 8 * kMiB));
  EXPECT_OK(room_.Populate(OrDie(memory::CreateHost(8 * kMiB)).descriptor.get(), 8 * kMiB));
}

TEST(Limits, SessionsShareTheServersQuota) {
  using enum server::Resource;
  using transport::kGiB;
  server::Admission admission;
  std::array<server::Admission::Account, 5> sessions = {};
  std::vector<server::Admission::Lease> leases;
  for (auto& session : std::span(sessions).first(4))
    leases.push_back(OrDie(admission.Take(kPlans, kGiB, &session, absl::OkStatus)));
  EXPECT_THAT(
      admission.Take(kPlans, 3, &sessions.front()),
      FailsWith(kResourceExhausted, "a session's plans must have at most 1073741824 bytes"));
  EXPECT_THAT(admission.Take(kPlans, 3, &sessions.back()),
              FailsWith(kResourceExhausted,
                        "the server's plans must have at most 4294967296 bytes, got 3 on top of"));
  leases.pop_back();
  EXPECT_THAT(admission.Take(kPlans, 3, &sessions.back(), [] { return Invalid("it failed"); }),
              IsInvalid("it failed"));
  leases.clear();
  EXPECT_EQ(admission.Used(kPlans).count + admission.Used(kPlans).bytes, 0);
  EXPECT_OK(admission.Take(kPlans, kGiB, &sessions.back()));
}

class Deadlines : public testing::Test {
 protected:
  // Of one that the server cannot finish.
  template <class Request, class Response>
  void ExpectDropped(transport::Method<Request, Response> method, const Request& request) {
    transport::Link hasty(OrDie(transport::Address::Parse(server_->addresses()[0])),
                          absl::Milliseconds(300));
    EXPECT_THAT(hasty.CallAsIs(method, request), FailsWith(kDeadlineExceeded, ""));
    EXPECT_TRUE(
        Eventually([&] { return parts_.admission.Used(server::Resource::kCalls).count == 0; }));
  }

  TemporaryFolder folder_;
  std::unique_ptr<Server> server_ = OrDie(Server::Start({{"unix:" + folder_.path() + "/s"}}));
  server::Parts& parts_ = server::Parts::Of(*server_);
  RawClient client_{server_->addresses()[0]};
};

TEST_F(Deadlines, EndAReleaseThatWaitsForItsBuffer) {
  v1::ReleaseBufferRequest request;
  request.set_session_token(client_.token());
  request.set_buffer_id(OrDie(client_.Register(OrDie(memory::CreateHost(8)).descriptor, 8)));
  const auto in_use =
      OrDie(OrDie(parts_.sessions.Find("", client_.token()))->buffers.Find(request.buffer_id()));
  ExpectDropped(&Stub::ReleaseBuffer, request);
}

TEST_F(Deadlines, EndACallThatWaitsForItsGpu) {
  SKIP_WITHOUT_GPUS(1);
  const std::lock_guard busy(*parts_.executors.all()[0].turn);
  ExpectDropped(&Stub::TopkSoftmax, InlineTop1());
}

}  // namespace
}  // namespace moeroute::test
