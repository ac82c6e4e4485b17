// Where a step's tensors lie in a lane's memory. The owner and the server each work this out from
// the plans, so the server takes no address or size from shared memory.
#pragma once

#include <absl/time/time.h>

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "kernels/engine/plan.h"
#include "kernels/select/stage.h"
#include "kernels/size_limits.h"
#include "lane/protocol/gathering.h"
#include "lane/protocol/inputs.h"

namespace moeroute::lane {

inline constexpr int64_t kMaxPlans = 1024;
inline constexpr int64_t kMaxTokens = 65536;
inline constexpr int64_t kMaxHiddenBytes = int64_t{1} << 31;  // Of a step.

// The shortest bounds how often an idle server wakes.
inline constexpr absl::Duration kMinTimeout = absl::Milliseconds(1);
inline constexpr absl::Duration kMaxTimeout = absl::Seconds(10);
inline constexpr absl::Duration kMaxPeerTimeout = absl::Minutes(10);  // A worker may be compiling.

absl::Status CheckTimeout(std::string_view name, absl::Duration timeout, absl::Duration longest);
// The hidden states of an exchange that takes so many rows a step.
absl::StatusOr<ArrayShape> TokenShape(int64_t hidden_size, DType dtype, int64_t max_rows);

// The tensors of a step. Its inputs are packed together, and so are its outputs.
struct Frame {
  // Routes the inputs into the outputs.
  absl::Status Run(kernels::RunOptions options) const;
  // What that would run on a GPU, if one kernel can.
  absl::StatusOr<std::optional<kernels::FusedStages>> Fused(const int32_t* live_rows) const;

  kernels::Plan* plan = nullptr;
  Route call;
  std::array<char*, kMaxInputs> inputs = {};  // Null for those that it lacks, or has in place.
  kernels::RowState* row_states = nullptr;    // In a merged lane.
  int64_t input_bytes = 0;
  int64_t output_bytes = 0;
  mutable kernels::LoweredCall lowered;
};

// The data buffer holds a DataHeader, the inputs and the answer slot.
class Layout {
 public:
  using Plans = std::vector<std::shared_ptr<kernels::Plan>>;
  static constexpr int64_t kInputsOffset = sizeof(DataHeader);

  // With sources, `max_tokens` is each one's, and there need be no plan.
  static absl::StatusOr<Layout> Create(const Plans& plans, int64_t max_tokens, int64_t sources);

  int64_t input_bytes() const { return input_bytes_; }
  int64_t output_bytes() const { return output_bytes_; }
  int64_t outputs_offset() const { return kInputsOffset + input_bytes_; }
  int64_t bytes() const { return outputs_offset() + output_bytes_; }
  // Where a plan's words begin in the ledger. One past the last plan gives its size.
  int64_t ledger_start(size_t plan) const { return ledger_starts_[plan]; }
  int64_t ledger_bytes() const { return ledger_starts_.back() * int64_t{sizeof(Counter)}; }
  int64_t mailbox_bytes() const { return int64_t{sizeof(Mailbox)} + ledger_bytes(); }
  int64_t max_tokens() const { return max_tokens_; }
  const Plans& plans() const { return plans_; }
  const InputShapes& shapes(size_t plan) const { return shapes_[plan]; }
  // The plan's `layer`, or else its place.
  int32_t layer(size_t plan) const { return layers_[plan]; }
  bool has_gates() const;
  int32_t sources() const { return sources_; }
  // Without tokens.
  const RingShape& ring_shape() const { return ring_shape_; }

  // Where its user keeps the inputs and outputs. `owner` goes into each tensor. A gate reads an
  // exchange's `tokens` in place.
  void Place(char* inputs, char* outputs, Device device, std::shared_ptr<void> owner = nullptr,
             char* tokens = nullptr);

  // Checks the request. The frame stays valid until the next call for the same plan.
  absl::StatusOr<const Frame*> FrameOf(Request request, BlockSize block_size = {});

  // Checks a merged lane's row counts.
  absl::StatusOr<Sources> SourcesOf(std::span<const int64_t> rows,
                                    std::span<const RingPair> rings) const;
  static Request MergedRequest(uint32_t plan, const Sources& sources);
  absl::Status CheckBlockSize(uint32_t plan, int64_t block_size) const;
  // How the rings fill the inputs of such a request's frame.
  Gathering GatheringOf(Request request, const Frame& frame, const Sources& sources) const;

 private:
  absl::Status Add(const std::shared_ptr<kernels::Plan>& plan);
  // Gives the rings room for any plan's inputs. They require those that all plans do.
  absl::Status ShapeRings();
  absl::StatusOr<Frame> MakeFrame(Request request, BlockSize block_size = {}) const;

  Plans plans_;
  std::vector<InputShapes> shapes_;
  std::vector<int32_t> layers_;
  std::vector<int64_t> block_sizes_;
  std::vector<int64_t> ledger_starts_ = {0};
  int64_t max_tokens_ = 0;  // Of a step.
  int32_t sources_ = 0;
  RingShape ring_shape_;
  RingLayout ring_;
  int64_t input_bytes_ = 0;
  int64_t output_bytes_ = 0;
  char* inputs_ = nullptr;
  char* outputs_ = nullptr;
  char* tokens_ = nullptr;
  Device device_;
  std::shared_ptr<void> owner_;
  using FrameKey = std::pair<uint64_t, BlockSize>;
  std::vector<std::optional<std::pair<FrameKey, Frame>>> last_frames_;  // By plan.
};

}  // namespace moeroute::lane
