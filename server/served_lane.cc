#include "server/served_lane.h"

#include <spdlog/spdlog.h>

#include <bit>

#include "kernels/cuda/runtime.h"
#include "kernels/engine/tensor_memory.h"
#include "server/answer.h"

namespace moeroute::server {

using proto::Verdict;

ServedLane::ServedLane(proto::LaneLayout layout, std::shared_ptr<Buffer> mailbox,
                       std::shared_ptr<Buffer> data, Stream stream, absl::Duration timeout)
    : layout_(std::move(layout)),
      mailbox_(std::move(mailbox)),
      data_(std::move(data)),
      stream_(stream),
      timeout_(timeout) {
  auto* start = static_cast<char*>(data_->region.data.get());
  layout_.Place(start + proto::LaneLayout::kInputsOffset, start + layout_.outputs_offset(),
                device());
}

ServedLane::~ServedLane() { kernels::Synchronize(device(), stream_).IgnoreError(); }

absl::StatusOr<std::shared_ptr<ServedLane>> ServedLane::Open(proto::LaneLayout layout,
                                                             std::shared_ptr<Buffer> mailbox,
                                                             std::shared_ptr<Buffer> data,
                                                             Stream stream,
                                                             absl::Duration timeout) {
  if (mailbox->region.device.is_cuda())
    return Invalid("mailbox_buffer_id must name host memory, got a GPU's");
  ASSIGN_OR_RETURN(const void* const header,
                   mailbox->region.Slice("the mailbox", 0, sizeof(proto::Mailbox)));
  const uint32_t version = static_cast<const volatile proto::Mailbox*>(header)->version;
  if (version != proto::kMailboxVersion) {
    return Invalid("the mailbox must have version %d, got %d; use a client of the server's release",
                   proto::kMailboxVersion, version);
  }
  ASSIGN_OR_RETURN(void* const start, data->region.Slice("the lane's data", 0, layout.bytes()));

  std::shared_ptr<ServedLane> lane(
      new ServedLane(std::move(layout), std::move(mailbox), std::move(data), stream, timeout));
  for (const auto& plan : lane->layout_.plans()) RETURN_IF_ERROR(plan->LoadOnto(lane->device()));

  if (lane->device().is_cuda()) {
    ASSIGN_OR_RETURN(lane->gpu_, kernels::InfoOf(lane->device()));
  }

  // An earlier server may have answered the last request, and the client may be reading that slot.
  ASSIGN_OR_RETURN(const Tensor answer,
                   kernels::Clone(Tensor::Vector(DType::kInt64, 1, start, lane->device()),
                                  Device::Cpu(), stream));
  lane->answered_ = *answer.as<uint64_t>() >> 32;
  return lane;
}

absl::Status ServedLane::Run(proto::Step step) {
  ASSIGN_OR_RETURN(const proto::Frame* const frame, layout_.FrameOf(step));
  return frame->Run(stream_);
}

absl::Status ServedLane::Answer(proto::Word::Value answer) const {
  auto* word = static_cast<proto::Word*>(data_->region.data.get());
  if (!device().is_cuda()) {
    word->Store(answer);
    return absl::OkStatus();
  }
  return kernels::OnDevice(device(), [&] {
    return kernels::CudaStatus(LaunchAnswer(word, answer, {gpu_, stream_}),
                               "queueing a lane's answer");
  });
}

bool ServedLane::Poll() {
  const auto& mailbox = *static_cast<const proto::Mailbox*>(mailbox_->region.data.get());
  const proto::Word::Value request = mailbox.request.Load();
  if (request.sequence == answered_) return false;
  answered_ = request.sequence;
  absl::Status status;
  Verdict verdict = Verdict::kPaused;
  if (mailbox.paused.Load().content == 0) {
    status = Run(std::bit_cast<proto::Step>(request.content));
    verdict = status.ok() ? Verdict::kRouted : Verdict::kRefused;
  }
  status.Update(Answer({request.sequence, static_cast<uint32_t>(verdict)}));
  if (!status.ok() && !std::exchange(warned_, true))
    spdlog::warn("a lane's request failed: {}", status.message());
  return true;
}

}  // namespace moeroute::server
