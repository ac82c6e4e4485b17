#pragma once

#include <string_view>
#include <thread>

#include "server/server.h"

namespace moeroute::test {

// A server whose GPU's stream is held up for half of the time, some milliseconds at once. Unlike
// freezing it, that is safe under MPS.
class DelayedServer {
 public:
  explicit DelayedServer(const ServerOptions& options);

 private:
  std::unique_ptr<Server> server_;
  std::jthread delayer_;
};

// The test program runs one, given this, an address, a device, and 1 or 0 for `resident`.
inline constexpr std::string_view kDelayedServerFlag = "--delayed-server";
// Prints "ready", and serves until SIGTERM.
void BeDelayedServer(const ServerOptions& options);

}  // namespace moeroute::test
