// A small seeded sample of what ./run fuzz tries.
#include <gtest/gtest.h>

#include <random>

#include "tests/fuzz/targets.h"

namespace moeroute::test {
namespace {

class Fuzz : public testing::TestWithParam<std::string> {};

TEST_P(Fuzz, SeedsAreAcceptedAndTheirMutationsDoNoHarm) {
  const FuzzTarget target = FuzzTargets().at(GetParam());
  const std::vector<std::string> seeds = target.seeds();
  std::mt19937 random(1);
  int refused = 0;
  for (int turn = 0; turn < 3000; ++turn) {
    std::string input = seeds[turn % seeds.size()];
    for (unsigned edits = 1 + random() % 4; edits > 0; --edits)
      input[random() % input.size()] = static_cast<char>(random());
    refused += target.run(input) ? 0 : 1;
  }
  EXPECT_GT(refused, 0);
  for (size_t i = 0; i < seeds.size(); ++i) EXPECT_TRUE(target.run(seeds[i])) << i;
}

INSTANTIATE_TEST_SUITE_P(, Fuzz, testing::Values("requests", "socket", "mailbox"),
                         [](const auto& info) { return info.param; });

}  // namespace
}  // namespace moeroute::test
