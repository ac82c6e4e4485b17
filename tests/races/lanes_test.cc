// A lane's real owner, serving loop and sources' calls under ThreadSanitizer. They share one
// mapping of the lane's memory, since it follows addresses.
#include <gtest/gtest.h>

#include <thread>

#include "kernels/engine/backend.h"
#include "lane/client/exchange.h"
#include "lane/client/plain_lane.h"
#include "lane/protocol/source_calls.h"
#include "lane/server/poller.h"
#include "memory/host.h"
#include "tests/reference/values.h"
#include "tests/support/calls.h"

namespace moeroute::lane {
namespace {

using test::OrDie;

constexpr int kExperts = 8;
constexpr absl::Duration kShort = absl::Milliseconds(1);

// The kernels are not instrumented, so this writes their ids again. It also holds a server up.
class WatchedBackend : public kernels::Backend {
 public:
  static inline std::atomic<bool> dawdles = false;

  absl::Status Run(kernels::Operator& op, const kernels::RunOptions& options) override {
    return real_.Run(op, options);
  }
  absl::StatusOr<Tensor> Upload(const Tensor& from) override { return real_.Upload(from); }
  absl::Status Launch(const kernels::Pipeline& pipeline,
                      const kernels::RunOptions& options) override {
    thread_local int launches = 0;
    if (dawdles && std::this_thread::get_id() != main_ && ++launches % 4 == 0)
      std::this_thread::sleep_for(std::chrono::microseconds(500 + launches % 11 * 100));
    RETURN_IF_ERROR(real_.Launch(pipeline, options));
    const kernels::SelectArgs& select = pipeline.Find<kernels::SelectStage>()->args;
    auto* const ids = static_cast<volatile int32_t*>(select.ids.data);
    for (int row = 0; row < select.rows; ++row) ids[row] = ids[row];
    return absl::OkStatus();
  }

 private:
  Backend& real_ = **Backend::For(Device::Cpu());
  std::thread::id main_ = std::this_thread::get_id();
};

class Races : public testing::Test {
 protected:
  void Open(const LaneOptions& options) {
    const Route prototype = {.config = {kExperts, 1}, .logits = test::MatrixOf(kExperts, {})};
    layout_ = OrDie(
        Layout::Create({OrDie(kernels::Plan::Create(prototype, nullptr))}, 1, options.sources));
    memory_ = OrDie(
        SharedMemory::Create(layout_, options, {}, OrDie(memory::CreateHost(layout_.bytes()))));
    owner_ = OrDie((options.sources > 0 ? Owner::Open<lane::Exchange>
                                        : Owner::Open<PlainLane>)({layout_, options, memory_}));
  }

  // For as long as the result is held.
  std::shared_ptr<ServedLane> ServeBy(Poller& poller) const {
    ServedLane::Details details = {.layout = layout_,
                                   .timeout = kShort,
                                   .tallies = {{}},
                                   .mailbox = memory_->mailbox.region,
                                   .data = memory_->data.region};
    for (const SharedMemory::Source& source : memory_->sources)
      details.rings.push_back(source.ring.region);
    return poller.Serve(OrDie(ServedLane::Open(std::move(details))));
  }

  static Tensor LogitsOf(int64_t step) {
    test::Values logits(kExperts);
    logits[step % kExperts] = 1;
    return test::RowOf(logits);
  }

  // Sends a row a step, and counts the replies. Now and then it is late.
  void Feed(int source, int64_t steps, bool is_late) {
    const RingLayout ring(memory_->spec.shape);
    Signals signals;
    Failures failures;
    SourceState state = {{.rings = {memory_->sources[source].ring.region.as<Ring>()},
                          .signals = &signals,
                          .failures = &failures,
                          .source_timeout_ns = memory_->spec.source_timeout_ns,
                          .reply_timeout_ns = memory_->spec.reply_timeout_ns}};
    for (int64_t step = 1; step <= steps; ++step) {
      if (is_late && step % 8 == source)
        std::this_thread::sleep_for(std::chrono::microseconds(step % 13 * 200));
      const Tensor logits = LogitsOf(step);
      const auto token = static_cast<float>(step);
      SendCall send = {
          .state = &state, .step_name = {{step, 0}}, .rows = 1, .given = 1, .input_count = 1};
      send.inputs[0] = {{logits.as<char>(), ring.inputs[0].row_bytes}, ring.inputs[0]};
      send.tokens = {{reinterpret_cast<const char*>(&token), sizeof(token)}, ring.tokens};
      HostTeam team;
      Perform(send, team);
      float reply = 0;
      Perform(ReceiveCall{&state, ring.reply, 1, reinterpret_cast<char*>(&reply)}, team);
      EXPECT_TRUE(reply == token || std::isnan(reply)) << reply;
      replies_ += reply == token ? 1 : 0;
    }
  }

  void Exchange(int64_t steps, bool sources_are_late) {
    const std::array sources = {std::jthread(&Races::Feed, this, 0, steps, sources_are_late),
                                std::jthread(&Races::Feed, this, 1, steps, sources_are_late)};
    for (int64_t step = 1; step <= steps; ++step) {
      CHECK_OK(owner_->Expect(0, std::array<int64_t, 2>{1, 1}, {step}, nullptr, {}));
      const Route::Outputs outputs = OrDie(owner_->Wait(nullptr));
      for (const int source : {0, 1}) {
        const bool missing = outputs.ids.as<int32_t>()[source] == -1;
        EXPECT_TRUE(missing || outputs.ids.as<int32_t>()[source] == step % kExperts);
        EXPECT_EQ(outputs.hidden_states.as<float>()[source], missing ? 0 : step);
      }
      CHECK_OK(owner_->Reply(outputs.hidden_states, nullptr, false));
    }
  }

  static LaneOptions ExchangeOptions(absl::Duration timeout) {
    return {.max_tokens = 1,
            .timeout = timeout,
            .sources = 2,
            .hidden_size = 1,
            .hidden_dtype = DType::kFloat32,
            .reply_timeout = std::min(4 * timeout, kMaxTimeout),
            .source_timeout = timeout};
  }

  Layout layout_;
  std::shared_ptr<SharedMemory> memory_;
  std::unique_ptr<Owner> owner_;
  std::atomic<int64_t> replies_ = 0;
};

TEST_F(Races, NoLateAnswerReachesTheOutputsAsServersComeAndGo) {
  Open({.max_tokens = 1, .timeout = kShort});
  WatchedBackend::dawdles = true;
  int64_t step = 0;
  while (owner_->stats().served < 300 || owner_->stats().fallbacks < 300) {
    const std::unique_ptr<Poller> poller = OrDie(Poller::Start(nullptr));
    const std::shared_ptr<ServedLane> served = ServeBy(*poller);
    for (int turn = 0; turn < 50; ++turn, std::this_thread::yield()) {
      const Route::Outputs outputs = OrDie(owner_->Run(0, {.logits = LogitsOf(++step)}, nullptr));
      ASSERT_EQ(*outputs.ids.as<int32_t>(), step % kExperts);
    }
  }
  WatchedBackend::dawdles = false;
  EXPECT_EQ(owner_->stats().served + owner_->stats().fallbacks, step);
}

TEST_F(Races, AServedExchangeReadsNothingWhileItIsWritten) {
  Open(ExchangeOptions(kMaxTimeout));
  const std::unique_ptr<Poller> poller = OrDie(Poller::Start(nullptr));
  const std::shared_ptr<ServedLane> served = ServeBy(*poller);
  Exchange(500, /*sources_are_late=*/false);
  EXPECT_EQ(owner_->stats().served, 500);
  EXPECT_EQ(replies_, 1000);
}

// There is no server, since a late one may read a slot that is being reused. Its answer is dropped.
TEST_F(Races, LateSourcesWriteNothingThatIsBeingRead) {
  Open(ExchangeOptions(kShort));
  Exchange(500, /*sources_are_late=*/true);
  EXPECT_GT(owner_->stats().missed_steps[0], 0);
  EXPECT_GT(replies_, 0);
}

}  // namespace
}  // namespace moeroute::lane

int main(int argc, char** argv) {
  moeroute::kernels::Backend::ReplaceCpu(new moeroute::lane::WatchedBackend);
  testing::InitGoogleTest(&argc, argv);
  return RUN_ALL_TESTS();
}
