#include "kernels/engine/admission.h"

#include <utility>

namespace moeroute::kernels {
namespace {

thread_local Admission* innermost = nullptr;

}  // namespace

Admission::Admission(Admit admit) : admit_(admit), outer_(std::exchange(innermost, this)) {}

Admission::~Admission() { innermost = outer_; }

absl::StatusOr<std::shared_ptr<void>> Admission::Ask(size_t bytes) {
  return innermost != nullptr ? innermost->admit_(bytes) : nullptr;
}

}  // namespace moeroute::kernels
