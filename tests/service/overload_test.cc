// More requests are sent at once than the server's memory holds.
#include <absl/strings/match.h>
#include <grpcpp/create_channel.h>
#include <grpcpp/generic/generic_stub.h>

#include <filesystem>
#include <future>
#include <list>
#include <thread>

#include "server/parts.h"
#include "tests/service/faulty_server.h"
#include "tests/service/raw_client.h"
#include "transport/wire_limits.h"

namespace moeroute::test {
namespace {

using enum absl::StatusCode;

using Channel = std::shared_ptr<grpc::Channel>;

Channel OwnConnection(const std::string& address) {
  grpc::ChannelArguments arguments;
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  return grpc::CreateCustomChannel(address, grpc::InsecureChannelCredentials(), arguments);
}

// As gRPC's stock clients call.
absl::Status Call(const Channel& channel, const v1::TopkSoftmaxRequest& request,
                  bool calls_it_short = false, absl::Duration timeout = absl::Minutes(2)) {
  grpc::ClientContext context;
  context.set_deadline(absl::ToChronoTime(absl::Now() + timeout));
  if (calls_it_short) context.AddMetadata(transport::kShortRequestKey, "1");
  v1::TopkSoftmaxResponse response;
  return transport::FromGrpc(Stub(channel).TopkSoftmax(&context, request, &response));
}

class Overload : public testing::TestWithParam<const char*> {
 protected:
  void SetUp() override {
    server_.AwaitLine("health on ");
    holder_.emplace(address_);
    held_ = std::async([&] { return holder_->Call(&Stub::Balanced, HeldCall(120'000)).status(); });
    server_.AwaitLine("holding");
  }

  TemporaryFolder folder_;
  const std::string address_ = "unix:" + folder_.path() + "/s";
  Process server_{
      {"/usr/bin/prlimit", "--as=1073741824:", std::filesystem::read_symlink("/proc/self/exe"),
       std::string(kFaultyServerFlag), "--devices=cpu", "--health=0", "--listen=" + address_}};
  const v1::TopkSoftmaxRequest long_request_ = LongTop1(120'000);
  std::optional<RawClient> holder_;
  std::future<absl::Status> held_;
  std::vector<std::jthread> senders_{16};
};

// Long requests that are sent as any client would, are called short, or are to gRPC's own services.
INSTANTIATE_TEST_SUITE_P(, Overload, testing::Values("long", "short", "health", "reflection"));

absl::Status SendAs(std::string_view kind, const Channel& channel,
                    const v1::TopkSoftmaxRequest& request) {
  if (kind == "long" || kind == "short") return Call(channel, request, kind == "short");
  grpc::ClientContext context;
  v1::TopkSoftmaxResponse response;
  std::promise<grpc::Status> status;
  grpc::TemplatedGenericStub<transport::Message, transport::Message>(channel).UnaryCall(
      &context,
      kind == "health" ? "/grpc.health.v1.Health/Check"
                       : "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo",
      {}, &request, &response, [&](const grpc::Status& ended) { status.set_value(ended); });
  return transport::FromGrpc(status.get_future().get());
}

TEST_P(Overload, LongRequestsCostNoOtherCallItsAnswer) {
  const std::string_view kind = GetParam();
  std::atomic<size_t> sending = senders_.size();
  std::atomic<int> read_whole = 0;
  for (std::jthread& sender : senders_) {
    sender = std::jthread([&] {
      for (int turn = 0; turn < 2; ++turn) {
        const absl::Status status = SendAs(kind, OwnConnection(address_), long_request_);
        read_whole += status.ok() || absl::StrContains(status.message(), " bytes") ? 1 : 0;
        EXPECT_THAT(status,
                    testing::AnyOf(absl::OkStatus(), FailsWith(kResourceExhausted, " must ")));
      }
      --sending;
    });
  }
  RawClient bystander(address_);
  while (sending > 0) EXPECT_OK(bystander.Ids(InlineTop1()));
  senders_.clear();
  EXPECT_GT(read_whole, 0);
  EXPECT_OK(Call(OwnConnection(address_), LongTop1(50'000)));
  EXPECT_OK(bystander.CallAsIs(&Stub::Balanced, LettingGoCall()));
  EXPECT_OK(held_.get());
}

// A call that has begun, and sends its request only when it is told to.
class Stalled {
 public:
  explicit Stalled(const Channel& channel)
      : writer_(grpc::internal::ClientWriterFactory<v1::TopkSoftmaxRequest>::Create(
            channel.get(),
            {"/moeroute.v1.Routing/TopkSoftmax", grpc::internal::RpcMethod::CLIENT_STREAMING},
            &context_, &response_)) {}

  absl::Status Finish() {
    writer_->WriteLast(InlineTop1(), {});
    return transport::FromGrpc(writer_->Finish());
  }

 private:
  grpc::ClientContext context_;
  v1::TopkSoftmaxResponse response_;
  std::unique_ptr<grpc::ClientWriter<v1::TopkSoftmaxRequest>> writer_;
};

class Turns : public testing::Test {
 protected:
  void Stall(uint64_t calls) {
    while (stalled_.size() < calls) {
      stalled_.emplace_back(channel_);
      ASSERT_TRUE(Eventually([&] { return turns_.Calls() == stalled_.size(); }));
    }
  }

  TemporaryFolder folder_;
  const std::string address_ = "unix:" + folder_.path() + "/s";
  std::unique_ptr<Server> server_ = OrDie(Server::Start({{address_}, {"cpu"}}));
  const server::Turns& turns_ = server::Parts::Of(*server_).admission.turns();
  Channel channel_ = OwnConnection(address_);
  std::list<Stalled> stalled_;
};

TEST_F(Turns, OnlyTheLastIsTakenFromASenderThatStalls) {
  Stall(turns_.room().turns);
  EXPECT_OK(Call(channel_, LongTop1(2'000)));
  EXPECT_THAT(stalled_.back().Finish(), FailsWith(kResourceExhausted, "must arrive within 1 s"));
  stalled_.pop_back();
  for (Stalled& call : stalled_) EXPECT_OK(call.Finish());
  EXPECT_EQ(turns_.Calls(), 0);
}

TEST_F(Turns, AShortRequestOfOurOwnClientHasItsOwn) {
  Stall(turns_.room().turns);
  EXPECT_OK(RawClient(address_).Ids(LongTop1(500)));
  for (Stalled& call : stalled_) EXPECT_OK(call.Finish());
}

TEST_F(Turns, ACallStopsWaitingAtItsDeadline) {
  Stall(turns_.room().turns + 4);
  EXPECT_THAT(Call(channel_, InlineTop1(), false, absl::Milliseconds(50)),
              FailsWith(kDeadlineExceeded, ""));
  stalled_.clear();
  EXPECT_TRUE(Eventually([&] { return turns_.Calls() == 0; }));
  EXPECT_OK(Call(channel_, InlineTop1()));
}

TEST(Arriving, ACallPastThoseThatWaitIsRefused) {
  server::Turns turns({.longest = 1, .turns = 1, .calls = 1});
  server::Call call;
  const auto within = [&](bool is_short) {
    return turns.Take(call, false, [&] { return turns.Take(call, is_short, absl::OkStatus); });
  };
  EXPECT_THAT(within(false), FailsWith(kResourceExhausted, "at most 1 requests arriving"));
  EXPECT_OK(within(true));
  EXPECT_THROW(
      turns.Take(call, false, []() -> absl::Status { throw std::bad_alloc(); }).IgnoreError(),
      std::bad_alloc);
  EXPECT_EQ(turns.Calls(), 0);
}

}  // namespace
}  // namespace moeroute::test
