// Runs a test for each way that a lane can be served.
#pragma once

#include "client/lane.h"
#include "server/server.h"
#include "tests/reference/values.h"
#include "tests/support/calls.h"
#include "tests/support/matchers.h"
#include "tests/support/process.h"

#define SKIP_UNLESS_PROCESSES_MAY_BE_KILLED()     \
  if (GetParam().embedded || kernels::UnderMps()) \
  GTEST_SKIP() << "needs processes that may be killed: not embedded, and not under MPS"

namespace moeroute::test {

struct LaneSetup {
  std::string name;
  Device device;
  Device server;
  bool embedded = false;
  bool resident = false;
  bool pinned = false;
};

void PrintTo(const LaneSetup& setup, std::ostream* out);

class Lanes : public testing::TestWithParam<LaneSetup> {
 protected:
  // So long that a busy machine does not reach it.
  static constexpr absl::Duration kPatient = absl::Seconds(10);

  void SetUp() override;
  void TearDown() override { std::ranges::for_each(captured_, &Lane::Close); }
  void StartServer();
  static Device device() { return GetParam().device; }
  // Where its lanes should be served.
  static Device Serving();
  static ServerOptions OptionsFor(const std::string& address);
  void StopServer();

  Lane Open(const std::vector<Plan<Route>>& plans, LaneOptions options);
  Lane Open(absl::Duration timeout = kPatient, OnTimeout on_timeout = OnTimeout::kLocal,
            int64_t max_tokens = 16);
  // One that a graph captures does not end by itself, so this is closed after the test.
  Lane ForGraphs(const Lane& lane) { return captured_.emplace_back(lane); }

  // Fresh logits for the plan, in host memory.
  Route Inputs(int64_t rows);
  // Takes a step with host inputs, and returns the name of the first output that differs from a
  // local call of `prototype` with them, if one does.
  std::string Step(const Lane& lane, const Route& inputs) {
    return Step(lane, *plan_, prototype_, inputs);
  }
  std::string Step(const Lane& lane, const Plan<Route>& plan, Route prototype, const Route& inputs);
  // `inputs` replace the prototype's.
  std::string Difference(const Route::Outputs& outputs, Route prototype, const Route& inputs);

  TemporaryFolder folder_;
  const std::string address_ = "unix:" + folder_.path() + "/s";
  std::unique_ptr<Server> embedded_;
  std::optional<ServerProcess> server_;
  std::shared_ptr<CUstream_st> stream_;
  Random random_{1};
  Route prototype_;  // DeepSeek-V3's, with blocks of 8.
  Router router_ = Router::Local();
  std::optional<Plan<Route>> plan_;
  std::vector<Lane> captured_;
};

}  // namespace moeroute::test
