#pragma once

#include <absl/time/time.h>

#include "kernels/cuda/gpu.h"
#include "proto/lane_layout.h"

#include "server/session.h"

namespace moeroute::server {

// The server's side of a lane. It runs on the device that holds its data buffer.
class ServedLane {
 public:
  // `stream` is that device's.
  static absl::StatusOr<std::shared_ptr<ServedLane>> Open(proto::LaneLayout layout,
                                                          std::shared_ptr<Buffer> mailbox,
                                                          std::shared_ptr<Buffer> data,
                                                          Stream stream, absl::Duration timeout);
  ServedLane(const ServedLane&) = delete;
  // Waits for its work on the GPU.
  ~ServedLane();

  // Serves the open request, if there is one, and says whether there was. On a GPU that only queues
  // the work. For one thread at a time.
  bool Poll();

  // How long its client waits.
  absl::Duration timeout() const { return timeout_; }

 private:
  ServedLane(proto::LaneLayout layout, std::shared_ptr<Buffer> mailbox,
             std::shared_ptr<Buffer> data, Stream stream, absl::Duration timeout);

  absl::Status Run(proto::Step step);
  absl::Status Answer(proto::Word::Value answer) const;
  Device device() const { return data_->region.device; }

  proto::LaneLayout layout_;
  std::shared_ptr<Buffer> mailbox_;
  std::shared_ptr<Buffer> data_;
  kernels::GpuInfo gpu_;
  Stream stream_;
  absl::Duration timeout_;
  uint32_t answered_ = 0;
  bool warned_ = false;
};

}  // namespace moeroute::server
