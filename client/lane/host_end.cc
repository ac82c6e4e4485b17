#include <algorithm>
#include <bit>
#include <mutex>
#include <thread>

#include "client/lane/end.h"
#include "kernels/engine/tensor_memory.h"
#include "kernels/status.h"

namespace moeroute::client {
namespace {

class HostEnd : public LaneEnd {
 public:
  HostEnd(const LaneMemory& memory, const LaneOptions& options, int64_t outputs_offset)
      : mailbox_(memory.header()),
        answer_(*reinterpret_cast<const proto::Word*>(memory.start())),
        slot_(memory.start() + outputs_offset),
        options_(options) {}

  absl::Status Submit(proto::Step step, const proto::Frame& frame, const Route& inputs,
                      Stream /*stream*/) override {
    *frame.call.live_rows.as<int32_t>() =
        kernels::LiveRows(inputs.live_rows.as<int32_t>(), step.rows);
    for (const auto member : {&Route::logits, &Route::is_padding, &Route::input_ids}) {
      const Tensor& to = frame.call.*member;
      if (to.given() && to.data != (inputs.*member).data)
        RETURN_IF_ERROR(kernels::Copy(inputs.*member, to, nullptr));
    }
    if (state_.Begin(answer_)) state_.Post(mailbox_, std::bit_cast<uint32_t>(step));
    return absl::OkStatus();
  }

  absl::Status Wait(const proto::Frame& frame, Stream /*stream*/) override {
    using Clock = std::chrono::steady_clock;
    const Clock::time_point deadline = Clock::now() + absl::ToChronoNanoseconds(options_.timeout);
    int turns = 0;
    const bool routed = state_.Await(answer_, [&] {
      __builtin_ia32_pause();
      if (++turns % 256 != 0) return false;
      std::this_thread::yield();  // The server may be waiting for this core.
      return Clock::now() > deadline;
    });
    {
      const std::lock_guard lock(mutex_);
      counts_ = state_.counts;
    }
    if (routed) {
      std::copy_n(slot_, frame.output_bytes, frame.call.out.weights.as<char>());
      return absl::OkStatus();
    }
    if (options_.on_timeout == OnTimeout::kInvalid) *frame.call.live_rows.as<int32_t>() = 0;
    return frame.Run(nullptr);
  }

  proto::StepCounts counts() const override {
    const std::lock_guard lock(mutex_);
    return counts_;
  }

 private:
  proto::Mailbox& mailbox_;
  const proto::Word& answer_;
  const char* slot_;
  LaneOptions options_;
  proto::ClientState state_;
  mutable std::mutex mutex_;
  proto::StepCounts counts_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<LaneEnd>> LaneEnd::OnHost(const LaneMemory& memory,
                                                         const LaneOptions& options,
                                                         proto::LaneLayout& layout) {
  ASSIGN_OR_RETURN(
      const Tensor outputs,
      kernels::Allocate(Tensor::Matrix(DType::kUint8, layout.output_bytes() / 256, 256),
                        Device::Cpu()));
  layout.Place(memory.start() + proto::LaneLayout::kInputsOffset, outputs.as<char>(), Device::Cpu(),
               std::make_shared<std::array<std::shared_ptr<void>, 2>>(
                   std::array{memory.data.region.data, outputs.owner}));
  return std::make_unique<HostEnd>(memory, options, layout.outputs_offset());
}

}  // namespace moeroute::client
