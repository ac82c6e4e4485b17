#include "kernels/pipeline.h"

namespace moeroute::kernels {

constinit const KernelLoader* KernelLoader::first = nullptr;

absl::Status Pipeline::Run(absl::Status (Stage::*method)(Execution&) const, Execution run) const {
  for (run.later = stages_; !run.later.empty();) {
    const Stage& stage = *run.later.front();
    run.later = run.later.subspan(1);
    RETURN_IF_ERROR((stage.*method)(run));
  }
  return absl::OkStatus();
}

}  // namespace moeroute::kernels
