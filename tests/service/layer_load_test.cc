#include "server/layer_load.h"

#include "server/load.h"
#include "tests/support/matchers.h"

namespace moeroute::test {
namespace {

using testing::ElementsAre;

TEST(LayerLoad, ForgetsAllButTheLastTwoPeriodsThatHadRoutes) {
  server::LayerLoad load(2);
  const auto arrangement = server::Arrangement::Of({.config = {2, 1}, .ep_size = 1});
  load.Place(arrangement);
  const auto after = [&](uint64_t first, uint64_t second) {
    load.Add(arrangement.Fold(std::array{first, second}));
    v1::GetActivityResponse::Layer layer;
    load.Describe(10, layer);
    load.EndPeriod(60);
    return std::array<uint64_t, 4>{layer.recent_load(0), layer.recent_load(1),
                                   layer.recent_rank_load(0),
                                   static_cast<uint64_t>(layer.recent_seconds())};
  };
  EXPECT_THAT(after(5, 0), ElementsAre(5, 0, 5, 10));
  EXPECT_THAT(after(0, 2), ElementsAre(5, 2, 7, 70));
  EXPECT_THAT(after(1, 0), ElementsAre(1, 2, 3, 70));
  EXPECT_THAT(after(0, 0), ElementsAre(1, 0, 1, 60));
  EXPECT_THAT(after(0, 0), ElementsAre(1, 0, 1, 60));
}

v1::ReportLoadRequest Report(const std::string& model) {
  v1::ReportLoadRequest report;
  report.set_model(model);
  v1::ReportLoadRequest::Layer& layer = *report.add_layers();
  layer.set_topk(1);
  layer.add_load(3);
  return report;
}

TEST(Load, ForgetsAModelThatHasHadNoRoutesForAQuarterOfAnHour) {
  server::Load load;
  const auto models = [&] {
    v1::GetActivityResponse activity;
    load.Read(activity);
    std::vector<std::string> names;
    for (const auto& layer : activity.layers()) names.push_back(layer.model());
    return names;
  };
  EXPECT_OK(load.Add(Report("finished")));
  for (int minute = 0; minute < 16; ++minute) {
    EXPECT_OK(load.Add(Report("busy")));
    EXPECT_THAT(models(), ElementsAre("busy", "finished"));
    load.EndPeriod();
  }
  EXPECT_THAT(models(), ElementsAre("busy"));
}

TEST(Load, TakesNothingOfABadReport) {
  server::Load load;
  v1::ReportLoadRequest report = Report("");
  *report.add_layers() = report.layers(0);
  report.mutable_layers(1)->add_physical_to_logical_map(1);
  EXPECT_EQ(load.Add(report).message(),
            "layers.physical_to_logical_map must be between -1 and the limit (0), got 1");
  EXPECT_EQ(load.Add(Report(std::string(257, 'a'))).message(),
            "model must have at most 256 bytes, got 257");
  v1::GetActivityResponse activity;
  load.Read(activity);
  EXPECT_EQ(activity.layers_size(), 0);
}

}  // namespace
}  // namespace moeroute::test
