#pragma once

#include <absl/functional/function_ref.h>
#include <absl/status/status.h>

#include <chrono>

namespace moeroute::kernels {

// While it lasts, this thread's waits and long computations ask `wanted` every few hundredths of a
// second, and end if it says so. `wanted` must outlive it.
class Interruption {
 public:
  explicit Interruption(absl::FunctionRef<bool()> wanted);
  Interruption(const Interruption&) = delete;
  ~Interruption();

  // Asks now.
  static bool Wanted();
  // For a computation to call between its parts. It asks only if it has not for a while.
  static absl::Status Check();

 private:
  absl::FunctionRef<bool()> wanted_;
  Interruption* outer_;
  std::chrono::steady_clock::time_point asked_;  // Zero before the first Check().
};

}  // namespace moeroute::kernels
