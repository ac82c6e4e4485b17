#pragma once

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>

#include <memory>

namespace moeroute::kernels {

// While it lasts, this thread's calls on the CPU ask `admit` before they take scratch memory, and
// hold its result while they have that. `admit` must outlive it.
class Admission {
 public:
  using Admit = absl::FunctionRef<absl::StatusOr<std::shared_ptr<void>>(size_t bytes)>;

  explicit Admission(Admit admit);
  Admission(const Admission&) = delete;
  ~Admission();

  static absl::StatusOr<std::shared_ptr<void>> Ask(size_t bytes);

 private:
  Admit admit_;
  Admission* outer_;
};

}  // namespace moeroute::kernels
