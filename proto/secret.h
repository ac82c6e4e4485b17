// Session tokens and tickets.
#pragma once

#include <random>
#include <string>

#include "kernels/status.h"

namespace moeroute::proto {

inline std::string NewSecret() {
  std::random_device random("/dev/urandom");
  return absl::StrFormat("%08x%08x%08x%08x", random(), random(), random(), random());
}

// A mistyped one is nearly a secret, so it is not repeated.
inline absl::Status CheckTicket(std::string_view ticket) {
  if (ticket.size() == 32) return absl::OkStatus();
  return Invalid("ticket must have 32 characters, got %d", ticket.size());
}

}  // namespace moeroute::proto
