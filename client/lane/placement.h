#pragma once

#include "client/lane/end.h"
#include "client/link.h"

namespace moeroute::client {

// Chooses the server's device for a lane, and makes the memory that the two will share.
// `asked_uuid` is ConnectOptions::device_uuid.
absl::StatusOr<LaneMemory> PlaceLane(const proto::LaneLayout& layout, const LaneOptions& options,
                                     const std::string& asked_uuid, Link& link);

}  // namespace moeroute::client
