#include "lane/server/served_lane.h"

#include <algorithm>
#include <numeric>

#include "kernels/cuda/runtime.h"
#include "kernels/engine/tensor_memory.h"
#include "kernels/route/tuning.h"
#include "lane/protocol/version.h"
#include "lane/server/logger.h"
#include "memory/pinned.h"

namespace moeroute::lane {
namespace {

constexpr int64_t kMostJobs = 2048;  // A lane's.

Delivery Unrouted(Verdict verdict) { return {.answer = {.verdict = verdict}}; }

}  // namespace

ServedLane::ServedLane(Details details) : details_(std::move(details)) {
  if (details_.gpu == nullptr) return;
  device_ = details_.gpu->device;
  queue_ = details_.gpu->queue();
}

ServedLane::~ServedLane() {
  if (device_.is_cuda()) kernels::Synchronize(device_, details_.gpu->Borrow().get()).IgnoreError();
}

absl::StatusOr<std::shared_ptr<ServedLane>> ServedLane::Open(Details details) {
  std::shared_ptr<ServedLane> lane(new ServedLane(std::move(details)));
  const auto borrowed = lane->device_.is_cuda() ? lane->details_.gpu->Borrow() : nullptr;
  RETURN_IF_ERROR(lane->Attach());
  return lane;
}

template <class Launch>
absl::Status ServedLane::Queue(Launch launch) const {
  return kernels::OnDevice(device_,
                           [&] { return kernels::CudaStatus(launch(), "serving a lane"); });
}

absl::StatusOr<char*> ServedLane::AddressOf(const memory::Region& region) {
  ASSIGN_OR_RETURN(pinned_.emplace_back(), memory::SeenFrom(device_, region));
  return pinned_.back().as<char>();
}

absl::Status ServedLane::Attach() {
  Layout& layout = details_.layout;
  const memory::Region& data = details_.data;
  if (details_.mailbox.device.is_cuda())
    return Invalid("mailbox_buffer_id must name host memory, got a GPU's");
  if (data.device.is_cuda() && data.device != device_) {
    return Invalid("device_uuid must name the GPU that reaches the data buffer (%s), got %s",
                   data.device.ToString(), device_.ToString());
  }
  RETURN_IF_ERROR(details_.mailbox.Slice("the mailbox", 0, sizeof(mailbox().version)).status());
  RETURN_IF_ERROR(CheckVersion("the mailbox", mailbox().version, "the server's"));
  RETURN_IF_ERROR(details_.mailbox.Slice("the mailbox", 0, layout.mailbox_bytes()).status());
  if (mailbox().owner_counts != 0) {
    for (Tally& tally : details_.tallies) tally.experts = 0;
  }
  RETURN_IF_ERROR(data.Slice("the lane's data", 0, layout.bytes()).status());

  ASSIGN_OR_RETURN(char* const start, AddressOf(data));
  header_ = reinterpret_cast<DataHeader*>(start);
  slot_ = start + layout.outputs_offset();
  if (device_.is_cuda()) RETURN_IF_ERROR(AllocateOnGpu());
  layout.Place(start + Layout::kInputsOffset,
               own_outputs_.given() ? own_outputs_.as<char>() : slot_, device_);
  for (size_t source = 0; source < details_.rings.size(); ++source) {
    ASSIGN_OR_RETURN(char* const ring, AddressOf(details_.rings[source]));
    rings_.push_back({reinterpret_cast<Ring*>(ring), details_.gpu_rings.empty()
                                                         ? nullptr
                                                         : details_.gpu_rings[source].as<Ring>()});
  }

  // An earlier server may have answered the last request, and the client may be reading that slot.
  ASSIGN_OR_RETURN(const Tensor answer,
                   kernels::Clone(Tensor::Vector(DType::kInt64, 1, &header_->answer, device_),
                                  Device::Cpu(), queue_.stream));
  seen_at_ = std::chrono::steady_clock::now();
  seen_ = answered_ = answer.as<Answer>()->sequence;
  return absl::OkStatus();
}

absl::Status ServedLane::AllocateOnGpu() {
  const Layout& layout = details_.layout;
  for (const auto& plan : layout.plans()) RETURN_IF_ERROR(plan->LoadOnto(device_));
  std::vector<int32_t> counts(layout.max_tokens() + 1);
  std::iota(counts.begin(), counts.end(), 0);
  ASSIGN_OR_RETURN(counts_,
                   kernels::Clone(Tensor::Vector(DType::kInt32, std::ssize(counts), counts.data()),
                                  device_, queue_.stream));
  const auto zeros = [&](Tensor& tensor, int64_t rows, int64_t row_bytes) -> absl::Status {
    ASSIGN_OR_RETURN(tensor,
                     kernels::Allocate(Tensor::Matrix(DType::kUint8, rows, row_bytes), device_));
    return Queue([&] { return cudaMemsetAsync(tensor.data, 0, tensor.size(), queue_.stream); });
  };
  // The gaps between the outputs are copied too.
  if (!details_.data.device.is_cuda() || details_.data_on_peer)
    return zeros(own_outputs_, layout.output_bytes() / 256, 256);
  if (!details_.gpu->resident || layout.sources() > 0 || layout.has_gates())
    return absl::OkStatus();

  const int64_t plans = std::ssize(layout.plans());
  const int64_t rows = std::min<int64_t>(layout.max_tokens(), kernels::kMaxFusedRows);
  const int64_t places = std::min(plans * (rows + 1), kMostJobs);
  RETURN_IF_ERROR(zeros(jobs_, places, JobBytes()));
  ASSIGN_OR_RETURN(char* const mailbox, AddressOf(details_.mailbox));
  lent_lane_ = {header_, &reinterpret_cast<Mailbox*>(mailbox)->paused, jobs_.as<char>(),
                static_cast<uint32_t>(places), static_cast<uint32_t>(plans)};
  return absl::OkStatus();
}

absl::StatusOr<std::optional<Delivery>> ServedLane::RunFrame(Request request, const Frame& frame,
                                                             uint32_t digest) {
  const auto live = static_cast<int32_t>(request.live);
  const int32_t* const count = device_.is_cuda() ? counts_.as<int32_t>() + live : &live;
  RETURN_IF_ERROR(
      frame.Run({.stream = queue_.stream,
                 .lane = {.live_rows = request.live < request.rows ? count : nullptr}}));
  const bool slot_is_far = own_outputs_.given();
  return Delivery{.answer = {.verdict = Verdict::kRouted, .digest = digest},
                  .reach = slot_is_far ? Reach::kEverybody : Reach::kThisGpu,
                  .tally = details_.tallies[request.plan].WithOutputs(frame.call.out),
                  .outputs = own_outputs_.as<char>(),
                  .slot = slot_,
                  .bytes = slot_is_far ? frame.output_bytes : 0};
}

absl::StatusOr<std::optional<Delivery>> ServedLane::Run(Request request) {
  if (mailbox().paused.Load() != 0) return Unrouted(Verdict::kDeclined);
  if (!rings_.empty()) return RunMerged(request);
  ASSIGN_OR_RETURN(const Frame* const frame, details_.layout.FrameOf(request));
  return RunFrame(request, *frame, 0);
}

absl::StatusOr<std::optional<Delivery>> ServedLane::RunMerged(Request request) {
  // Read first, since the owner may have found every entry and moved on.
  const bool abandoned = mailbox().abandoned.Load() == request.sequence + 1U;
  const Expectation& expectation = mailbox().expectation;
  std::array<int64_t, kMaxSources> rows = {};
  std::array<uint32_t, kMaxSources> taken = {};
  for (size_t source = 0; source < rings_.size(); ++source) {
    const Expectation::Source expected = expectation.sources[source].Load();
    rows[source] = expected.rows;
    taken[source] = expected.taken;
  }
  ASSIGN_OR_RETURN(const Sources sources,
                   details_.layout.SourcesOf({rows.data(), rings_.size()}, rings_));
  request = Layout::MergedRequest(request.plan, sources);
  ASSIGN_OR_RETURN(const Frame* const frame,
                   details_.layout.FrameOf(request, expectation.block_size.Load()));
  Gathering gathering = details_.layout.GatheringOf(request, *frame, sources);
  gathering.inputs_on_gpu = !details_.gpu_rings.empty();

  const Name name = {expectation.step.Load(), static_cast<int32_t>(expectation.layer.Load())};
  Picks picks;
  for (int source = 0; source < sources.count; ++source) {
    picks[source] = gathering.Find(source, *details_.rings[source].as<Ring>(), name, taken[source]);
    if (picks[source].outcome == Pick::kMismatched) return Unrouted(Verdict::kDeclined);
  }
  if (gathering.Missing(picks.data()) != 0)
    return abandoned ? std::optional(Unrouted(Verdict::kDeclined)) : std::nullopt;
  if (device_.is_cuda()) {
    RETURN_IF_ERROR(Queue([&] { return LaunchGather(gathering, picks, queue_); }));
  } else {
    gathering.TakeInputs(picks.data(), {});
  }
  return RunFrame(request, *frame, gathering.Digest(picks.data()));
}

bool ServedLane::Serve(Request request) {
  const absl::StatusOr<std::optional<Delivery>> ran = Run(request);
  if (ran.ok() && !*ran) return false;
  Delivery delivery = ran.ok() ? **ran : Unrouted(Verdict::kRefused);
  delivery.word = &header_->answer;
  delivery.answer.sequence = answered_ = request.sequence;
  if (device_.is_cuda()) {
    unsent_ = delivery;
  } else {
    delivery.word->Put(delivery.answer);
    delivery.tally.Count(0, 1);
  }
  details_.observer->Answered(std::chrono::steady_clock::now() - seen_at_, !ran.ok());
  if (!ran.ok() && !std::exchange(warned_, true))
    Logger().warn("a lane's request failed: {}", ran.status().message());
  return true;
}

const Word<uint64_t>* ServedLane::Ledger(size_t plan) const {
  return LedgerOf(&mailbox()) + details_.layout.ledger_start(plan);
}

void ServedLane::CountFallbacks() {
  const uint64_t total = mailbox().fallbacks.Load();
  const uint64_t fresh = total - mailbox().fallbacks_seen.Load();
  if (fresh == 0) return;
  mailbox().fallbacks_seen.Put(total);
  details_.observer->FellBack(static_cast<uint32_t>(fresh));
}

ServedLane::News ServedLane::Poll() {
  const Request request = mailbox().request.Load();
  const uint16_t sequence = request.sequence;
  const bool is_new = sequence != std::exchange(seen_, sequence);
  if (is_new) seen_at_ = std::chrono::steady_clock::now();
  // A resident kernel may have answered a request that the mailbox does not show yet.
  const bool is_open = sequence != answered_ && NextSequence(sequence) != answered_;
  const bool served = !lent_ && !unsent_ && is_open && Serve(request);
  CountFallbacks();
  return {is_new, served};
}

LentLane ServedLane::Lend() {
  lent_ = true;
  lent_lane_->answered = answered_;
  return *lent_lane_;
}

void ServedLane::TakeBack(const LentLane& lent) {
  lent_ = false;
  answered_ = lent.answered;
  details_.observer->AnsweredByResident(lent.steps);
  if (!lent.has_unserved) return;
  Serve(lent.unserved);
  StoreJob(lent.unserved).IgnoreError();  // Such a step is served here again.
}

absl::Status ServedLane::StoreJob(Request request) {
  ASSIGN_OR_RETURN(const Frame* const frame, details_.layout.FrameOf(request));
  ASSIGN_OR_RETURN(const auto fused, frame->Fused(nullptr));
  if (!fused) return absl::OkStatus();
  const std::vector<char> job =
      MakeJob(request, fused->select, fused->groups,
              details_.tallies[request.plan].WithOutputs(frame->call.out), queue_.gpu);
  return Queue([&] {
    return cudaMemcpyAsync(lent_lane_->jobs + lent_lane_->PlaceOf(request) * JobBytes(), job.data(),
                           job.size(), cudaMemcpyHostToDevice, queue_.stream);
  });
}

}  // namespace moeroute::lane
