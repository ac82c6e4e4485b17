// Session tokens and tickets.
#pragma once

#include <absl/log/check.h>
#include <absl/strings/escaping.h>
#include <absl/strings/str_cat.h>
#include <unistd.h>

#include <cstdlib>
#include <string>

#include "kernels/status.h"

namespace moeroute::transport {

inline std::string NewSecret() {
  std::string bytes(16, '\0');
  PCHECK(getentropy(bytes.data(), bytes.size()) == 0);  // It needs no descriptor.
  return absl::BytesToHexString(bytes);
}

// A mistyped one is nearly a secret, so it is not repeated.
inline absl::Status CheckTicket(std::string_view ticket) {
  if (ticket.size() == 32) return absl::OkStatus();
  return Invalid("ticket must have 32 characters, got %d", ticket.size());
}

// What a merged lane has for each source.
enum class Offered : char { kRing = 'r', kGpuRing = 'g', kLifeline = 'l' };

// The packet that asks the session socket for it.
inline std::string ClaimFor(std::string_view ticket, Offered which) {
  return std::string(ticket) + static_cast<char>(which);
}

// Before a descriptor's id, it asks the session socket to close that descriptor.
inline constexpr std::string_view kWithdraw = "-";

// What the session socket sends in place of a token: "!", the status's code, a space, its message.
inline std::string Refusal(const absl::Status& status) {
  return absl::StrCat("!", status.raw_code(), " ", status.message());
}

inline absl::StatusOr<std::string> TokenIn(std::string greeting) {
  if (!greeting.starts_with('!')) return greeting;
  return absl::Status(static_cast<absl::StatusCode>(std::strtol(&greeting[1], nullptr, 10)),
                      greeting.substr(greeting.find(' ') + 1));
}

}  // namespace moeroute::transport
