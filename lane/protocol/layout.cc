#include "lane/protocol/layout.h"

#include <algorithm>
#include <bit>

#include "kernels/engine/call.h"
#include "kernels/engine/tensor_memory.h"

namespace moeroute::lane {
namespace {

constexpr uint32_t kEveryInput = (1U << kMaxInputs) - 1;

}  // namespace

absl::Status CheckTimeout(std::string_view name, absl::Duration timeout, absl::Duration longest) {
  if (timeout >= kMinTimeout && timeout <= longest) return absl::OkStatus();
  return Invalid("%s must be between %s and %s, got %s", name, absl::FormatDuration(kMinTimeout),
                 absl::FormatDuration(longest), absl::FormatDuration(timeout));
}

absl::StatusOr<ArrayShape> TokenShape(int64_t hidden_size, DType dtype, int64_t max_rows) {
  kernels::Checker check(kernels::Checker::Tables::kTrust);
  if (!check.Range("hidden_size", hidden_size, 1, kMaxHiddenSize) ||
      !check.OneOf("hidden_dtype", dtype, kernels::kFloatTypes) ||
      !check.Range("the bytes of a step's hidden states", max_rows * hidden_size * SizeOf(dtype), 1,
                   kMaxHiddenBytes)) {
    return check.status();
  }
  return ArrayShape{dtype, 2, static_cast<int32_t>(hidden_size), true};
}

absl::Status Frame::Run(kernels::RunOptions options) const {
  options.lane.row_states = row_states;
  return plan->Repeat(call, lowered, options);
}

absl::StatusOr<std::optional<kernels::FusedStages>> Frame::Fused(const int32_t* live_rows) const {
  RETURN_IF_ERROR(plan->Lower(call, lowered));
  return kernels::FuseAll(lowered.pipeline, {.live_rows = live_rows});
}

absl::Status Layout::Add(const std::shared_ptr<kernels::Plan>& plan) {
  const kernels::Operator op = plan->Prototype();
  const Route* route = std::get_if<Route>(&op);
  if (route == nullptr)
    return Invalid("plans must each be of Route, got one of %s", kernels::NameOfOperator(op));

  layers_.push_back(kernels::Narrow(route->layer >= 0 ? route->layer : std::ssize(plans_)));
  block_sizes_.push_back(route->block_size);
  ledger_starts_.push_back(ledger_starts_.back() + kernels::CountedIds(*route));
  shapes_.push_back(ShapesOf(FieldsOf(*route)));
  plans_.push_back(plan);
  if (const Tensor& states = route->hidden_states; states.given())
    RETURN_IF_ERROR(TokenShape(states.columns(), states.dtype, max_tokens_).status());
  if (route->permute) return Invalid("permute must be false in a lane's plans, got true");
  if (route->group_size != Permute::kUnquantized)
    return Invalid("group_size must not be set in a lane's plans, got %d", route->group_size);
  if (sources_ > 0 && route->dispatch_plan)
    return Invalid("dispatch_plan must be false in a merged lane's plans, got true");
  return absl::OkStatus();
}

absl::Status Layout::ShapeRings() {
  const Route blank;
  size_t number = 0;
  for (const kernels::Field& field : FieldsOf(blank)) {
    if (!IsRowInput(field)) continue;
    ArrayShape& common = ring_shape_.inputs.at(number);
    bool required = true;
    bool differ = false;
    for (const InputShapes& shapes : shapes_) {
      const ArrayShape& own = shapes[number];
      required &= own.required != 0;
      if (common.dtype == DType::kNone) common = own;
      if (own.dtype == DType::kNone || (own.dtype == common.dtype && own.columns == common.columns))
        continue;
      differ = true;
      if (own.required || common.required) {
        return Invalid("a merged lane's plans must all take the same %s, got %s and %s", field.name,
                       TensorOf(common, 0).ToString(), TensorOf(own, 0).ToString());
      }
    }
    common.required = common.required && required;
    if (differ) common = {};  // It is optional, so a source that gives it is refused.
    ++number;
  }
  return absl::OkStatus();
}

absl::StatusOr<Layout> Layout::Create(const Plans& plans, int64_t max_tokens, int64_t sources) {
  kernels::Checker check(kernels::Checker::Tables::kTrust);
  check.Range("the number of plans", std::ssize(plans), sources > 0 ? 0 : 1, kMaxPlans);
  check.Range("sources", sources, 0, kMaxSources);
  check.Range("max_tokens", max_tokens, 1, kMaxTokens / std::max<int64_t>(sources, 1));
  RETURN_IF_ERROR(check.status());
  Layout layout;
  layout.max_tokens_ = max_tokens * std::max<int64_t>(sources, 1);
  layout.sources_ = static_cast<int32_t>(sources);
  layout.ring_shape_.max_rows = static_cast<int32_t>(max_tokens);
  for (const std::shared_ptr<kernels::Plan>& plan : plans) RETURN_IF_ERROR(layout.Add(plan));
  if (sources > 0) RETURN_IF_ERROR(layout.ShapeRings());
  layout.ring_ = RingLayout(layout.ring_shape_);
  // Measuring reads no tensor, so any addresses do that lie far enough apart.
  layout.Place(std::bit_cast<char*>(uintptr_t{1} << 40), std::bit_cast<char*>(uintptr_t{2} << 40),
               {});
  for (uint32_t plan = 0; plan < plans.size(); ++plan) {
    ASSIGN_OR_RETURN(
        const Frame largest,
        layout.MakeFrame({plan, static_cast<uint32_t>(layout.max_tokens_), kEveryInput}));
    layout.input_bytes_ = std::max(layout.input_bytes_, largest.input_bytes);
    // A step with smaller blocks has more of them, but at most one for each route.
    const int64_t more_blocks = sources > 0 ? kernels::SlotBytes(largest.call.out.ids) : 0;
    layout.output_bytes_ = std::max(layout.output_bytes_, largest.output_bytes + more_blocks);
  }
  return layout;
}

bool Layout::has_gates() const { return std::ranges::any_of(plans_, &kernels::Plan::has_gate); }

void Layout::Place(char* inputs, char* outputs, Device device, std::shared_ptr<void> owner,
                   char* tokens) {
  tokens_ = tokens;
  inputs_ = inputs;
  outputs_ = outputs;
  device_ = device;
  owner_ = std::move(owner);
  last_frames_.assign(plans_.size(), std::nullopt);
}

absl::StatusOr<Frame> Layout::MakeFrame(Request request, BlockSize block_size) const {
  kernels::Plan& plan = *plans_[request.plan];
  Frame frame = {.plan = &plan};
  const auto pack = [&](const Tensor& shape, char* start, int64_t& used) {
    Tensor tensor = kernels::DenseAt(shape, start + used, device_);
    tensor.owner = owner_;
    used += kernels::SlotBytes(shape);
    return tensor;
  };
  size_t count = 0;
  for (const kernels::Field& field : FieldsOf(frame.call)) {
    if (!IsRowInput(field)) continue;
    const size_t number = count++;
    const ArrayShape& shape = shapes_[request.plan][number];
    if (shape.dtype == DType::kNone || !(shape.required || request.inputs >> number & 1)) continue;
    if (tokens_ != nullptr && &field.tensor() == &frame.call.hidden_states) {
      field.tensor() = kernels::DenseAt(TensorOf(shape, request.rows), tokens_, device_);
      continue;
    }
    field.tensor() = pack(TensorOf(shape, request.rows), inputs_, frame.input_bytes);
    frame.inputs[number] = field.tensor().as<char>();
  }
  if (sources_ > 0) {
    frame.row_states = pack(Tensor::Vector(DType::kUint8, request.rows), inputs_, frame.input_bytes)
                           .as<kernels::RowState>();
  }
  kernels::Operator bound = frame.call;
  RETURN_IF_ERROR(plan.Bind(bound));
  if (block_size.given != 0) {
    RETURN_IF_ERROR(CheckBlockSize(request.plan, block_size.size));
    frame.lowered.block_size = std::get<Route>(bound).block_size = block_size.size;
  }
  const auto output = [&](std::string_view /*name*/, const Tensor& shape) {
    return pack(shape, outputs_, frame.output_bytes);
  };
  RETURN_IF_ERROR(
      kernels::PrepareCall(bound, {.allocate = output}, kernels::Checker::Tables::kTrust).status());
  frame.call.out = std::get<Route>(bound).out;
  return frame;
}

absl::StatusOr<const Frame*> Layout::FrameOf(Request request, BlockSize block_size) {
  if (request.plan >= plans_.size() || request.rows > max_tokens_) {
    return Invalid("a step must have one of %d plans and at most %d rows, got plan %d and %d rows",
                   plans_.size(), max_tokens_, uint64_t{request.plan}, uint64_t{request.rows});
  }
  auto& last = last_frames_[request.plan];
  if (const FrameKey key = {request.shape(), block_size}; !last || last->first != key) {
    ASSIGN_OR_RETURN(Frame frame, MakeFrame(request, block_size));
    last.emplace(key, std::move(frame));
  }
  return &last->second;
}

absl::StatusOr<Sources> Layout::SourcesOf(std::span<const int64_t> rows,
                                          std::span<const RingPair> rings) const {
  if (std::ssize(rows) != sources_) {
    return Invalid("rows must have a count for each of the lane's %d sources, got %d counts",
                   sources_, rows.size());
  }
  Sources sources;
  for (const int64_t count : rows) {
    if (count < 0 || count > ring_shape_.max_rows) {
      return Invalid("rows must each be between 0 and max_tokens (%d), got %d",
                     ring_shape_.max_rows, count);
    }
    sources.total_rows += sources.rows[sources.count++] = kernels::Narrow(count);
  }
  std::ranges::copy(rings, sources.rings.begin());
  return sources;
}

Request Layout::MergedRequest(uint32_t plan, const Sources& sources) {
  const auto rows = static_cast<uint32_t>(sources.total_rows);
  return {plan, rows, kEveryInput, rows};
}

absl::Status Layout::CheckBlockSize(uint32_t plan, int64_t block_size) const {
  if (block_size >= 0 && block_size <= block_sizes_[plan]) return absl::OkStatus();
  return Invalid("block_size must be between 0 and the plan's (%d), got %d", block_sizes_[plan],
                 block_size);
}

Gathering Layout::GatheringOf(Request request, const Frame& frame, const Sources& sources) const {
  Gathering gathering = {
      .sources = sources, .replay_bit = 1U << ReplayIdsNumber(), .row_states = frame.row_states};
  for (int number = 0; number < kMaxInputs; ++number) {
    if (frame.inputs[number] == nullptr) continue;
    const uint32_t bit = 1U << number;
    gathering.inputs[gathering.input_count++] = {ring_.inputs[number], frame.inputs[number], bit};
    if (shapes_[request.plan][number].required) gathering.required |= bit;
  }
  return gathering;
}

}  // namespace moeroute::lane
