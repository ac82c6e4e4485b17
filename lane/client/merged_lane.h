#pragma once

#include <vector>

#include "lane/client/owner.h"
#include "lane/protocol/merged_calls.h"

namespace moeroute::lane {

// A lane whose sources bring the rows.
class MergedLane : public Owner {
 public:
  absl::Status Expect(std::optional<uint32_t> plan, std::span<const int64_t> rows,
                      const StepName& name, Stream stream,
                      std::optional<int64_t> block_size) override;
  void GiveUp(std::optional<int64_t> source) const override;

 protected:
  struct Step {
    std::optional<uint32_t> plan;
    Sources sources;
    BlockSize block_size;
  };

  absl::Status Attach(Setup& setup) override;
  absl::StatusOr<Route::Outputs> Finish(Stream stream) override { return Merge({}, stream); }
  // The wait for the open step. `tokens` says where any hidden states go.
  absl::StatusOr<Route::Outputs> Merge(const Gathering::Input& tokens, Stream stream);

  Step step_;  // The last that was expected.
  kernels::RowState missing_state_ = kernels::RowState::kLost;
  uint32_t harmless_inputs_ = 0;  // A source may give these whatever the step's plan.

 private:
  std::vector<RingPair> rings_;
};

}  // namespace moeroute::lane
