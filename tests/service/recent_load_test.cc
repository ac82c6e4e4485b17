#include "server/recent_load.h"

#include "tests/support/matchers.h"

namespace moeroute::test {
namespace {

using testing::ElementsAre;

TEST(RecentLoad, ForgetsAllButTheLastTwoPeriodsThatHadRoutes) {
  server::RecentLoad recent;
  recent.Rearrange(server::Arrangement::Of({.config = {2, 1}, .ep_size = 1}));
  const auto after = [&](uint64_t first, uint64_t second) {
    recent.Advance(std::array{first, second});
    v1::GetActivityResponse::Layer layer;
    recent.Describe(layer);
    recent.EndPeriod();
    return std::array{layer.recent_load(0), layer.recent_load(1), layer.recent_rank_load(0)};
  };
  EXPECT_THAT(after(5, 0), ElementsAre(5, 0, 5));
  EXPECT_THAT(after(5, 2), ElementsAre(5, 2, 7));
  EXPECT_THAT(after(6, 2), ElementsAre(1, 2, 3));
  EXPECT_THAT(after(6, 2), ElementsAre(1, 0, 1));
  EXPECT_THAT(after(6, 2), ElementsAre(1, 0, 1));
}

}  // namespace
}  // namespace moeroute::test
