#pragma once

#include <absl/status/statusor.h>

#include "proto/tls.h"

namespace moeroute::proto {

// The same, with each file's contents in place of its path. None need be given.
absl::StatusOr<Tls> ReadPem(Tls files);

}  // namespace moeroute::proto
