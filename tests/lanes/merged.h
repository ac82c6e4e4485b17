#pragma once

#include <string>
#include <vector>

#include <map>

#include "client/lane.h"

namespace moeroute::test {

// A merged lane, its sources, and what its steps should give. Arrays are given on the host.
class Merged {
 public:
  Merged(Lane opened, const Router& router, Plan<Route> plan, Route prototype, Device device,
         Stream stream);

  // Without a step in the name, these number their calls.
  void Send(size_t source, const Route& inputs, const StepName& name = {},
            const Tensor& hidden_states = {});
  // Takes a step in which the sources have sent `batches`, and names an output that is wrong.
  std::string Receive(const std::vector<Route>& batches, const StepName& name = {});
  std::string Step(const std::vector<Route>& batches);
  std::string Difference(const Route::Outputs& outputs, const std::vector<Route>& batches) const;

  static std::vector<int64_t> RowsOf(const std::vector<Route>& batches);

  Lane lane;
  std::vector<LaneSource> sources;

 protected:
  // The name, with a step if it has none. A source's calls are numbered apart from the owner's.
  StepName Numbered(const StepName& name, std::optional<size_t> source = std::nullopt);

  Plan<Route> plan_;
  Route prototype_;
  Device device_;
  Stream stream_;
  std::map<std::optional<size_t>, int64_t> calls_;
};

// Names an output that is not a local call's on all the batches' rows together.
std::string MergedDifference(const Route::Outputs& outputs, const Route& prototype,
                             const std::vector<Route>& batches);

// The rows of a source that is missing.
Route Dead(Route batch);
// The same in a step that fails for it.
Route Lost(Route batch);

}  // namespace moeroute::test
