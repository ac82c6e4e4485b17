#pragma once

#include <absl/functional/function_ref.h>
#include <absl/status/status.h>

#include <string>

namespace moeroute::test {

// For each of a server's limits: what its refusal must say, and how to send a request ten times
// past it.
void ForEachOversizeRequest(
    const std::string& unix_address,
    absl::FunctionRef<void(const std::string& refusal, absl::FunctionRef<absl::Status()> send)>
        visit);

}  // namespace moeroute::test
