#pragma once

#include "lane/client/owner.h"

namespace moeroute::lane {

// A lane whose owner brings the logits itself.
class PlainLane : public Owner {
 public:
  absl::StatusOr<Tensor> Logits(uint32_t plan, int64_t rows) override;
  absl::Status Submit(uint32_t plan, const Route& inputs, Stream stream) override;
  absl::StatusOr<Route::Outputs> Run(uint32_t plan, const Route& inputs, Stream stream) override;

 private:
  absl::StatusOr<SubmitCall> Prepare(uint32_t plan, const Route& inputs);
  absl::StatusOr<Route::Outputs> Finish(Stream stream) override {
    return SubmitAndWait(nullptr, stream);
  }
  // `submit` is null if it has been performed.
  absl::StatusOr<Route::Outputs> SubmitAndWait(const SubmitCall* submit, Stream stream);

  Request request_;  // Of the open step.
};

}  // namespace moeroute::lane
