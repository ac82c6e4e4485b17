#pragma once

#include <absl/status/status.h>
#include <absl/strings/ascii.h>
#include <absl/strings/escaping.h>

#include <string>
#include <string_view>

namespace moeroute {

// The text with its control characters spelt out, so that it stays one line and leaves a terminal
// alone. Letters of any language stay as they are.
inline std::string Printable(std::string_view text) {
  std::string shown;
  while (!text.empty()) {
    const bool is_c1 = text >= "\xc2\x80" && text < "\xc2\xa0";
    const std::string_view next = text.substr(0, is_c1 ? 2 : 1);
    shown += is_c1 || absl::ascii_iscntrl(next[0]) ? absl::CHexEscape(next) : next;
    text.remove_prefix(next.size());
  }
  return shown;
}

// For a status whose message may hold a path or an address.
inline absl::Status Printable(const absl::Status& status) {
  return {status.code(), Printable(status.message())};
}

}  // namespace moeroute
