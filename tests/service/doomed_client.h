#pragma once

#include <string>

namespace moeroute::test {

// The test program becomes a client when it is run as `PROGRAM --doomed-client ADDRESS MEMORY`.
inline constexpr std::string_view kDoomedClientFlag = "--doomed-client";

// Shares 64 MiB of "host", "ipc" or "vmm" memory (or "none") with the server, prints "ready", and
// waits to be killed. With "lane", it takes steps on a host lane meanwhile.
// With a TCP address as `memory`, it is a MixedClient.
[[noreturn]] void BeDoomedClient(const std::string& address, const std::string& memory);

}  // namespace moeroute::test
