// Unruly workers and their server, frozen, killed and restarted at random. --gtest_random_seed=N
// gives another course of events.
#include "tests/lanes/unruly.h"

#include <absl/time/clock.h>

#include <csignal>

#include "tests/lanes/fixture.h"

namespace moeroute::test {
namespace {

class UnrulyWorkers : public Lanes {
 protected:
  static constexpr int kServer = World::kOwner + 1;

  void Start(int number) {
    if (number == kServer) return StartServer();
    workers_[number].emplace(
        std::vector<std::string>{"/proc/self/exe", std::string(kUnrulyWorkerFlag), folder_.path(),
                                 absl::StrCat(number), absl::StrCat(random_())});
  }

  // Whether every source but one gets through some more steps.
  bool GoOnWithout(int absent) const {
    const World::Counts& counts = world_.carries_tokens ? world_.answered : world_.taken;
    const std::vector<int64_t> before(counts.begin(), counts.end());
    return Eventually([&] {
      for (int source = 0; source < World::kSources; ++source) {
        if (source != absent && counts[source] < before[source] + 8) return false;
      }
      return true;
    });
  }

  void Disturb(int number, bool kills) {
    Process& victim = number == kServer ? *server_ : *workers_[number];
    if (kills) {
      ASSERT_EQ(victim.Stop(SIGKILL), SIGKILL) << "it had ended by itself";
    } else {
      victim.Freeze();
    }
    if (number == World::kOwner) {
      absl::SleepFor(absl::Milliseconds(random_() % 300));
    } else if (number == kServer) {
      ASSERT_TRUE(GoOnWithout(number));
    } else {
      const int64_t missed = world_.missed[number];
      ASSERT_TRUE(GoOnWithout(number));
      EXPECT_GT(world_.missed[number], missed);
    }
    kills ? Start(number) : victim.Thaw();
    ASSERT_TRUE(GoOnWithout(kServer));
  }

  void Run(bool carries_tokens) {
    random_.seed(GTEST_FLAG_GET(random_seed));
    world_.device = device();
    world_.carries_tokens = carries_tokens;
    for (int number = 0; number < kServer; ++number) Start(number);
    ASSERT_TRUE(GoOnWithout(kServer));
    std::vector<std::pair<int, bool>> events;
    for (int number = 0; number <= kServer; ++number)
      events.insert(events.end(), {{number, false}, {number, true}});
    events.emplace_back(World::kOwner, true);
    std::ranges::shuffle(events, random_);
    for (const auto& [number, kills] : events)
      ASSERT_NO_FATAL_FAILURE(Disturb(number, kills)) << number << (kills ? " killed" : " frozen");
    EXPECT_EQ(world_.wrong, 0);
  }

  World& world_ = World::In(folder_.path());
  std::array<std::optional<Process>, kServer> workers_;
};

TEST_P(UnrulyWorkers, NeverGetAnotherStepsRoutes) {
  SKIP_UNLESS_PROCESSES_MAY_BE_KILLED();
  Run(/*carries_tokens=*/false);
}

TEST_P(UnrulyWorkers, NeverGetAnotherStepsTokens) {
  SKIP_UNLESS_PROCESSES_MAY_BE_KILLED();
  Run(/*carries_tokens=*/true);
}

INSTANTIATE_TEST_SUITE_P(, UnrulyWorkers,
                         testing::Values(LaneSetup{"Host"}, LaneSetup{"Gpu", kGpu, kGpu}),
                         [](const auto& info) { return info.param.name; });

}  // namespace
}  // namespace moeroute::test
