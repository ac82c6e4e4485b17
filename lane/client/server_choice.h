#pragma once

#include "lane/client/shared_memory.h"
#include "transport/link.h"

namespace moeroute::lane {

// Chooses the server's device for a lane, and makes the memory that the two will share.
// `asked_uuid` is ConnectOptions::device_uuid.
absl::StatusOr<std::shared_ptr<SharedMemory>> CreateSharedMemory(const Layout& layout,
                                                                 const LaneOptions& options,
                                                                 const std::string& asked_uuid,
                                                                 transport::Link& link);

// Returns the server's id for a lane's data buffer.
absl::StatusOr<uint64_t> RegisterData(const memory::Shareable& data, const ServerChoice& server,
                                      transport::Link& link);

}  // namespace moeroute::lane
