// A Unix socket of small packets, each of which may carry a descriptor.
#pragma once

#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include <string>
#include <string_view>

#include "memory/descriptor.h"

namespace moeroute::memory {

struct Packet {
  std::string bytes;      // Cut at 128.
  Descriptor descriptor;  // Of several, only the first is kept.
};

// Replaces a socket that nobody listens on, but neither a live one nor any other file.
absl::StatusOr<Descriptor> Listen(const std::string& path, int type);
absl::StatusOr<Descriptor> Connect(const std::string& path);

// Never blocks: a full socket is an error.
absl::Status Send(const Descriptor& socket, std::string_view bytes, int descriptor = -1);
// Unavailable once the peer has closed its end; DeadlineExceeded if nothing came in time.
absl::StatusOr<Packet> Receive(const Descriptor& socket, absl::Duration timeout);
// Waits for the peer to close its end, and says whether it has.
bool AwaitHangUp(const Descriptor& socket, absl::Duration timeout);

}  // namespace moeroute::memory
