#include "tests/lanes/unruly.h"

#include <absl/log/log.h>
#include <absl/time/clock.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "kernels/cuda/runtime.h"
#include "kernels/engine/tensor_memory.h"
#include "memory/descriptor.h"
#include "tests/lanes/merged.h"
#include "tests/reference/values.h"
#include "tests/support/calls.h"

namespace moeroute::test {
namespace {

constexpr int kLayers = 2;
constexpr int64_t kExperts = 16;
constexpr int64_t kHiddenSize = 24;
constexpr int64_t kMaxTokens = 3;

// All that passes between a source and the owner at a position. Neighbours often have as many rows.
struct Content {
  Content(int64_t position, int source) {
    Random random(position * World::kSources + source);
    rows = random() % 8 == 0 ? 1 : kMaxTokens;
    inputs.logits = NormalMatrix(random, rows, kExperts, DType::kFloat32);
    tokens = NormalMatrix(random, rows, kHiddenSize, DType::kFloat32);
    reply = NormalMatrix(random, rows, kHiddenSize, DType::kFloat32);
  }

  int64_t rows;
  Route inputs;
  Tensor tokens;
  Tensor reply;
};

class Worker {
 public:
  Worker(const std::string& folder, uint64_t seed)
      : world_(World::In(folder)),
        random_(seed),
        router_(Insist([&] { return Router::Connect("unix:" + folder + "/s"); })) {}

  [[noreturn]] void Own() {
    const Route prototype = {
        .config = {kExperts, 4}, .logits = MatrixOf(kExperts, {}), .block_size = 4};
    std::vector<Plan<Route>> plans;
    plans.reserve(kLayers);
    for (int layer = 0; layer < kLayers; ++layer)
      plans.push_back(Insist([&] { return router_.MakePlan(prototype); }));
    const LaneOptions options = {.max_tokens = kMaxTokens,
                                 .device = world_.device,
                                 .timeout = timeout_,
                                 .sources = World::kSources,
                                 .hidden_size = world_.carries_tokens ? kHiddenSize : 0,
                                 .hidden_dtype = DType::kFloat32,
                                 .reply_timeout = 4 * timeout_,
                                 .source_timeout = timeout_};
    const Lane lane = Insist([&] { return Lane::Open(router_, plans, options); });
    for (int source = 0; source < World::kSources; ++source) {
      auto& ticket = world_.tickets.at(world_.owners + 1)[source];
      OrDie(lane.Ticket(source)).copy(ticket.data(), ticket.size());
    }
    ++world_.owners;
    while (true) {
      const int64_t position = world_.position += Rarely() ? random_() % 3 : 1;
      TakeStep(lane, plans[position % kLayers], prototype, position);
    }
  }

  [[noreturn]] void Feed(int number) {
    int owner = 0;
    const auto ticket = [&] { return world_.tickets.at(owner = world_.owners)[number].data(); };
    const LaneSource source = Insist([&] { return LaneSource::Join(router_, ticket()); });
    // It starts some way behind or ahead.
    for (int64_t position = world_.position + static_cast<int>(random_() % 7) - 3;; ++position) {
      while (owner != world_.owners && !source.Rejoin(router_, ticket(), stream_.get()).ok())
        owner = 0;
      if (Rarely()) position += static_cast<int>(random_() % 5) - 3;
      position = std::max<int64_t>(position, 0);
      if (!SendStep(source, number, position)) position = world_.position;
    }
  }

 private:
  // The server may be restarting.
  template <class Attempt>
  static auto Insist(Attempt attempt) -> decltype(attempt())::value_type {
    for (;; absl::SleepFor(absl::Milliseconds(5))) {
      if (auto result = attempt(); result.ok()) return *std::move(result);
    }
  }

  bool Rarely() { return random_() % 40 == 0; }
  void Dawdle() {
    if (Rarely()) absl::SleepFor(timeout_ * (random_() % 20) / 10);
  }
  Tensor Placed(const Tensor& tensor) const {
    return OrDie(kernels::Clone(tensor, world_.device, stream_.get()));
  }
  Values Fetch(const Tensor& tensor) const {
    return ValuesOf(OrDie(kernels::Clone(tensor, Device::Cpu(), stream_.get())));
  }
  void Expect(bool right, std::string_view what, int64_t position) {
    if (right) return;
    LOG(ERROR) << what << " wrong at position " << position;
    ++world_.wrong;
  }

  void TakeStep(const Lane& lane, const Plan<Route>& plan, const Route& prototype,
                int64_t position) {
    std::vector<Content> contents;
    std::array<int64_t, World::kSources> rows = {};
    for (int source = 0; source < World::kSources; ++source)
      rows[source] = contents.emplace_back(position, source).rows;
    CHECK_OK(lane.Expect(plan, rows, {position / kLayers}, stream_.get()));
    Dawdle();
    const absl::StatusOr<Route::Outputs> waited = lane.Wait(stream_.get());
    absl::Status status = waited.status();
    status.Update(lane.Check(stream_.get()));
    const std::vector<int64_t> missing = lane.stats().missing_sources;
    const bool fails = !missing.empty() && !world_.carries_tokens;
    Expect(fails ? absl::IsDeadlineExceeded(status) : status.ok(), "the step's status is",
           position);
    std::vector<Route> batches;
    Values tokens;
    Values reply;
    for (int source = 0; source < World::kSources; ++source) {
      const Content& content = contents[source];
      const bool is_missing = std::ranges::count(missing, source) > 0;
      ++(is_missing ? world_.missed : world_.taken)[source];
      batches.push_back(is_missing ? (fails ? Lost : Dead)(content.inputs) : content.inputs);
      std::ranges::copy(is_missing ? Values(content.tokens.size()) : ValuesOf(content.tokens),
                        std::back_inserter(tokens));
      std::ranges::copy(ValuesOf(content.reply), std::back_inserter(reply));
    }
    if (!waited.ok()) return;
    const Route::Outputs& outputs = *waited;
    Expect(MergedDifference(outputs, prototype, batches).empty(), "the routes are", position);
    if (!world_.carries_tokens) return;
    Dawdle();
    Expect(Fetch(outputs.hidden_states) == tokens, "the hidden states are", position);
    const bool follows_skipped = std::exchange(skipped_, Rarely());
    if (skipped_) return;
    const Tensor output = Placed(MatrixOf(kHiddenSize, reply));
    const auto send = [&](bool latest) {
      absl::Status sent = lane.Reply(output, stream_.get(), latest);
      sent.Update(lane.Check(stream_.get()));
      return sent;
    };
    Expect(follows_skipped ? absl::IsFailedPrecondition(send(false)) && send(true).ok()
                           : send(false).ok(),
           "the reply's status is", position);
  }

  // False if the source has lost its place.
  bool SendStep(const LaneSource& source, int number, int64_t position) {
    const Content content(position, number);
    const Route inputs = {.logits = Placed(content.inputs.logits)};
    const Tensor tokens = world_.carries_tokens ? Placed(content.tokens) : Tensor();
    const SourceStats before = source.stats();
    Dawdle();
    do {
      CHECK_OK(
          source.Submit(inputs, tokens, {position / kLayers, position % kLayers}, stream_.get()));
    } while (Rarely());
    CHECK_OK(kernels::Synchronize(world_.device, stream_.get()));
    if (!world_.carries_tokens)
      return source.stats().late == before.late && source.stats().overflowed == before.overflowed;
    const bool follows_skipped = std::exchange(skipped_, Rarely());
    if (skipped_) return true;
    Dawdle();
    absl::Status status = source.Receive(tokens, stream_.get(), /*latest=*/follows_skipped);
    status.Update(source.Check(stream_.get()));
    const Values output = Fetch(tokens);
    const bool answered = status.ok();
    Expect(answered == (source.stats().unanswered == before.unanswered), "the count is", position);
    Expect(answered ? output == ValuesOf(content.reply)
                    : std::ranges::all_of(output, [](double x) { return std::isnan(x); }),
           "the reply is", position);
    if (answered) ++world_.answered[number];
    return answered;
  }

  World& world_;
  bool skipped_ = false;  // The last reply, or receive.
  Random random_;
  Router router_;
  // Processes take turns on a GPU.
  absl::Duration timeout_ = absl::Milliseconds(world_.device.is_cuda() ? 40 : 10);
  std::shared_ptr<CUstream_st> stream_ = OrDie(kernels::NewStream(world_.device));
};

}  // namespace

World& World::In(const std::string& folder) {
  const memory::Descriptor file(open((folder + "/world").c_str(), O_RDWR | O_CREAT, 0600));
  PCHECK(ftruncate(file.get(), sizeof(World)) == 0);
  void* const data =
      mmap(nullptr, sizeof(World), PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
  PCHECK(data != MAP_FAILED);
  return *static_cast<World*>(data);
}

void BeUnrulyWorker(const std::string& folder, int number, uint64_t seed) {
  Worker worker(folder, seed);
  if (number == World::kOwner) worker.Own();
  worker.Feed(number);
}

}  // namespace moeroute::test
