#pragma once

#include <absl/status/status.h>

#include <string_view>

namespace moeroute::server {

// Sends spdlog's records, and gRPC's, to standard output: one line each, whatever they hold.
absl::Status SetUpLogging(std::string_view format, const std::string& level);

}  // namespace moeroute::server
