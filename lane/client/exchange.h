#pragma once

#include "lane/client/merged_lane.h"

namespace moeroute::lane {

// A merged lane that carries its sources' hidden states in, and the output back.
class Exchange : public MergedLane {
 public:
  absl::Status Reply(const Tensor& output, Stream stream, bool latest) override;

 private:
  absl::Status Attach(Setup& setup) override;
  absl::StatusOr<Route::Outputs> Finish(Stream stream) override;

  RingLayout ring_;
  std::optional<Step> waited_;  // The last step that was.
  bool replied_ = false;
  Tensor uncounted_ids_;  // That step's, if the server may have missed it.
};

}  // namespace moeroute::lane
