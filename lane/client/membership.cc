#include "lane/client/membership.h"

#include <absl/strings/str_cat.h>
#include <fcntl.h>

#include <atomic>

#include "kernels/checker.h"
#include "kernels/cuda/runtime.h"
#include "kernels/engine/tensor_memory.h"
#include "lane/client/lifeline.h"
#include "lane/protocol/layout.h"
#include "lane/protocol/version.h"
#include "memory/cuda_vmm.h"
#include "memory/host.h"
#include "memory/pinned.h"

namespace moeroute::lane {
namespace {

std::string_view TextIn(const RingSpec::Text& text) {
  return {text.data(), strnlen(text.data(), text.size())};
}

}  // namespace

bool HasLiveSource(const memory::Descriptor& ring) {
  flock lock = {.l_type = F_WRLCK};
  return fcntl(ring.get(), F_OFD_GETLK, &lock) != 0 || lock.l_type != F_UNLCK;
}

absl::StatusOr<RingSpec> Membership::SpecIn(const memory::Descriptor& ring) {
  ASSIGN_OR_RETURN(const memory::Region start, memory::ImportHost(ring, sizeof(uint64_t)));
  RETURN_IF_ERROR(CheckVersion("the ring", *start.as<uint64_t>(), "its owner's"));
  ASSIGN_OR_RETURN(const memory::Region header, memory::ImportHost(ring, sizeof(Ring)));
  const RingSpec spec = *header.as<RingSpec>();
  kernels::Checker check(kernels::Checker::Tables::kTrust);
  check.Range("the ring's sources", spec.sources, 1, kMaxSources);
  check.Range("the ring's rows", spec.shape.max_rows, 1, kMaxTokens);
  check.Range("the ring's only layer", spec.only_layer, kNoLayer, kMaxLayers - 1);
  check.Range("the ring's hidden size", spec.shape.tokens.columns, 0, kMaxHiddenSize);
  check.Range("the ring's tokens' input", spec.shape.tokens_input, -1, kMaxInputs - 1);
  for (const ArrayShape& input : spec.shape.inputs)
    check.Range("the ring's columns", input.columns, 0, kMaxHiddenSize);
  RETURN_IF_ERROR(check.status());
  const int32_t shared = spec.shape.tokens_input;
  if (shared >= 0 && spec.shape.inputs[shared].row_bytes() != spec.shape.tokens.row_bytes())
    return Invalid("the ring's tokens must have the shape of its input %d, got another", shared);
  if (spec.gpu_ring_bytes != 0 && std::cmp_less(spec.gpu_ring_bytes, RingLayout(spec.shape).bytes))
    return Invalid("the ring on the GPU must hold its arrays, got %d bytes", spec.gpu_ring_bytes);
  RETURN_IF_ERROR(
      CheckTimeout("source_timeout", absl::Nanoseconds(spec.source_timeout_ns), kMaxPeerTimeout));
  RETURN_IF_ERROR(
      CheckTimeout("reply_timeout", absl::Nanoseconds(spec.reply_timeout_ns), kMaxPeerTimeout));
  return spec;
}

absl::StatusOr<std::unique_ptr<Membership>> Membership::Open(RingHandles handles) {
  std::unique_ptr<Membership> self(new Membership);
  ASSIGN_OR_RETURN(self->spec_, SpecIn(handles.ring));
  self->layout_ = RingLayout(self->spec_.shape);
  ASSIGN_OR_RETURN(self->mapping_, memory::ImportHost(handles.ring, self->layout_.bytes));
  // A lock belongs to an open file, and every copy of the descriptor shares the owner's.
  self->presence_ = memory::Descriptor(
      open(absl::StrCat("/proc/self/fd/", handles.ring.get()).c_str(), O_RDONLY | O_CLOEXEC));
  if (!self->presence_.valid()) return absl::ErrnoToStatus(errno, "opening a ring through /proc");
  self->not_inherited_.emplace(self->presence_.get());
  self->handles_ = std::move(handles);

  return self;
}

void Membership::WatchOwner(Signals& signals) {
  signals.owner_gone.Put(0);
  if (!handles_.lifeline.valid()) return;
  watcher_ =
      Lifeline::Watch(std::move(handles_.lifeline), [&signals] { signals.owner_gone.Put(1); });
}

absl::Status Membership::TakeOver() {
  if (holder_ != 0) return absl::OkStatus();
  const uint64_t holder = ring().sent.holder.Load() + 1;
  ring().sent.holder.Put(holder);
  const std::atomic_ref writer(ring().writer);
  Timer timer(spec_.source_timeout_ns);
  for (uint64_t none = 0; !writer.compare_exchange_strong(none, 0); none = 0) {
    if (!HasLiveSource(presence_)) {
      writer = 0;  // That one has died.
    } else if (timer.Expired()) {
      return absl::UnavailableError(
          "the last source with this ticket is stopped in the middle of a submit: end its process");
    }
  }
  const flock shared = {.l_type = F_RDLCK};
  if (fcntl(presence_.get(), F_OFD_SETLK, &shared) != 0)
    return absl::ErrnoToStatus(errno, "locking a ring");
  holder_ = holder;
  return absl::OkStatus();
}

absl::Status Membership::CheckHeld() const {
  if (holder_ == 0 || ring().sent.holder.Load() == holder_) return absl::OkStatus();
  return absl::FailedPreconditionError("another source has taken this one's ticket over");
}

absl::Status Membership::AsWriter(absl::FunctionRef<absl::Status()> submit) const {
  const std::atomic_ref writer(ring().writer);
  // It can only be held by a source that is about to find that it has been replaced.
  Timer timer(spec_.source_timeout_ns);
  for (uint64_t none = 0; !writer.compare_exchange_strong(none, holder_); none = 0) {
    if (timer.Expired()) return absl::UnavailableError("another source is using this one's ticket");
  }
  absl::Status status = submit();
  writer = 0;
  return status;
}

// The last source may have used either ring, or died between its writes to the two.
absl::Status Membership::BringInStep(const memory::Region& gpu_ring) const {
  Ring::Sent* const there = &gpu_ring.as<Ring>()->sent;
  ASSIGN_OR_RETURN(const auto stream, kernels::NewStream(gpu_ring.device));
  Ring::Sent sent;
  RETURN_IF_ERROR(kernels::Copy(Tensor::Vector(DType::kUint8, sizeof(sent), there, gpu_ring.device),
                                Tensor::Vector(DType::kUint8, sizeof(sent), &sent), stream.get()));
  RETURN_IF_ERROR(kernels::Synchronize(gpu_ring.device, stream.get()));
  Ring::Sent& here = ring().sent;
  if (static_cast<int32_t>(sent.last.Load() - here.last.Load()) > 0) {
    for (int slot = 0; slot < kRingDepth; ++slot) here.slots[slot].Put(sent.slots[slot].Peek());
    here.last.Put(sent.last.Load());
  }

  // The entries must be there before their count is.
  sent = here;
  RETURN_IF_ERROR(
      kernels::WriteBytes(&sent.slots, sizeof(sent.slots), &there->slots, gpu_ring.device));
  return kernels::WriteBytes(&sent, sizeof(sent), there, gpu_ring.device);
}

absl::StatusOr<Attachment> Membership::AttachTo(Device device,
                                                std::vector<memory::Region>& memory) {
  RETURN_IF_ERROR(TakeOver());
  Attachment attachment = {.holder = holder_,
                           .source_timeout_ns = spec_.source_timeout_ns,
                           .reply_timeout_ns = spec_.reply_timeout_ns,
                           .inputs_on_gpu = spec_.inputs_on_gpu != 0};
  const bool same_gpu =
      device.is_cuda() && kernels::GpuUuid(device).value_or("?") == TextIn(spec_.gpu_uuid);
  if (device.is_cuda() && spec_.gpu_ring_bytes != 0) {
    // Only trying tells whether this GPU reaches that one.
    const absl::StatusOr<memory::Region> gpu_ring =
        memory::ImportVmm(handles_.gpu_ring, spec_.gpu_ring_bytes, device, !same_gpu);
    if (gpu_ring.ok()) {
      RETURN_IF_ERROR(BringInStep(*gpu_ring));
      attachment.rings.gpu = memory.emplace_back(*gpu_ring).as<Ring>();
      attachment.place = same_gpu ? RingLocation::kSameGpu : RingLocation::kPeerGpu;
    }
  }
  memory::Region on_host = mapping_;
  if (device.is_cuda()) {
    const bool tokens_on_gpu = attachment.rings.gpu != nullptr;
    ASSIGN_OR_RETURN(
        on_host,
        memory::ImportHost(handles_.ring, tokens_on_gpu ? layout_.servers_bytes : layout_.bytes));
  }
  ASSIGN_OR_RETURN(memory.emplace_back(), memory::SeenFrom(device, on_host));
  attachment.rings.host = memory.back().as<Ring>();
  slowness_.Put({same_gpu && kernels::ContextName(device) != TextIn(spec_.gpu_context),
                 spec_.gpu_ring_bytes != 0 && attachment.rings.gpu == nullptr});
  ring().slowness.Put(slowness());
  return attachment;
}

}  // namespace moeroute::lane
