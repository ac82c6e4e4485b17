#pragma once

#include <memory>

#include "client/lane.h"
#include "memory/region.h"
#include "proto/lane_layout.h"

namespace moeroute::client {

// What a lane shares with its server.
struct LaneMemory {
  proto::Mailbox& header() const {
    return *static_cast<proto::Mailbox*>(mailbox.region.data.get());
  }
  char* start() const { return static_cast<char*>(data.region.data.get()); }

  memory::Shareable mailbox;
  memory::Shareable data;  // On the device that serves the lane.
};

// The client's side of the protocol, on the lane's device.
class LaneEnd {
 public:
  // Each places `layout` where the client keeps its inputs and outputs.
  static absl::StatusOr<std::unique_ptr<LaneEnd>> OnHost(const LaneMemory& memory,
                                                         const LaneOptions& options,
                                                         proto::LaneLayout& layout);
  static absl::StatusOr<std::unique_ptr<LaneEnd>> OnGpu(const LaneMemory& memory,
                                                        const LaneOptions& options,
                                                        proto::LaneLayout& layout);

  LaneEnd() = default;
  LaneEnd(const LaneEnd&) = delete;
  virtual ~LaneEnd() = default;

  // Copies `inputs`, which have been checked, into the frame and posts the step.
  virtual absl::Status Submit(proto::Step step, const proto::Frame& frame, const Route& inputs,
                              Stream stream) = 0;
  // Fills the frame's outputs: from the answer, or else by running it.
  virtual absl::Status Wait(const proto::Frame& frame, Stream stream) = 0;
  virtual proto::StepCounts counts() const = 0;
};

}  // namespace moeroute::client
