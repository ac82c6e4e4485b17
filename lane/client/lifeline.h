#pragma once

#include <absl/status/statusor.h>

#include <functional>
#include <memory>
#include <optional>
#include <thread>

#include "memory/descriptor.h"
#include "transport/fork_guard.h"

namespace moeroute::lane {

// Tells an exchange's sources, without a server, that its owner has closed it or died.
class Lifeline {
 public:
  static absl::StatusOr<std::unique_ptr<Lifeline>> Create();
  Lifeline(const Lifeline&) = delete;

  const memory::Descriptor& for_sources() const { return far_; }
  // In a source: calls `cut` on a thread of its own, once the lifeline has gone.
  static std::jthread Watch(memory::Descriptor far, std::function<void()> cut);

 private:
  Lifeline() = default;

  memory::Descriptor near_;
  memory::Descriptor far_;
  std::optional<transport::ClosedInChildren> not_inherited_;
};

}  // namespace moeroute::lane
