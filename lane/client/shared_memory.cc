#include "lane/client/shared_memory.h"

#include "kernels/cuda/runtime.h"
#include "kernels/engine/tensor_memory.h"
#include "lane/protocol/version.h"
#include "memory/cuda_vmm.h"
#include "memory/host.h"
#include "transport/secret.h"

namespace moeroute::lane {
namespace {

template <class Header>
absl::Status Start(const memory::Shareable& shared, const Header& header) {
  return kernels::WriteBytes(&header, sizeof(header), shared.region.data.get(),
                             shared.region.device);
}

absl::StatusOr<RingSpec> SpecOf(const Layout& layout, const LaneOptions& options) {
  RingSpec spec = {.version = LayoutVersion(),
                   .shape = layout.ring_shape(),
                   .source_timeout_ns = absl::ToInt64Nanoseconds(options.source_timeout),
                   .reply_timeout_ns = absl::ToInt64Nanoseconds(options.reply_timeout),
                   .sources = options.sources,
                   .only_layer = layout.plans().size() == 1 ? layout.layer(0) : kNoLayer};
  if (options.hidden_size == 0) return spec;
  ASSIGN_OR_RETURN(spec.shape.tokens,
                   TokenShape(options.hidden_size, options.hidden_dtype, layout.max_tokens()));
  if (layout.has_gates()) {
    spec.shape.tokens_input = HiddenStatesNumber();
    const ArrayShape& gates = spec.shape.inputs[spec.shape.tokens_input];
    if (gates.columns != options.hidden_size || gates.dtype != options.hidden_dtype) {
      return Invalid(
          "hidden_size and hidden_dtype must be those of the plans' gates (%d, %s), got %d and %s",
          gates.columns, kernels::NameOf(gates.dtype), options.hidden_size,
          kernels::NameOf(options.hidden_dtype));
    }
  }
  // A step may have no plan.
  for (ArrayShape& input : spec.shape.inputs) input.required = false;
  if (!options.device.is_cuda()) return spec;
  ASSIGN_OR_RETURN(const std::string uuid, kernels::GpuUuid(options.device));
  uuid.copy(spec.gpu_uuid.data(), spec.gpu_uuid.size());
  kernels::ContextName(options.device).copy(spec.gpu_context.data(), spec.gpu_context.size());
  return spec;
}

}  // namespace

absl::Status CheckOptions(const Layout& layout, const LaneOptions& options) {
  RETURN_IF_ERROR(CheckTimeout("timeout", options.timeout, kMaxTimeout));
  RETURN_IF_ERROR(CheckTimeout("reply_timeout", options.reply_timeout, kMaxPeerTimeout));
  RETURN_IF_ERROR(CheckTimeout("source_timeout", options.source_timeout, kMaxPeerTimeout));
  if (options.hidden_size == 0 && layout.plans().empty())
    return Invalid("the number of plans must be between 1 and %d without hidden_size, got 0",
                   kMaxPlans);
  if (options.hidden_size != 0 && options.sources == 0)
    return Invalid("sources must be at least 1 with hidden_size, got 0");
  RETURN_IF_ERROR(kernels::DeviceScope(options.device).status());
  return SpecOf(layout, options).status();
}

absl::StatusOr<std::shared_ptr<SharedMemory>> SharedMemory::Create(const Layout& layout,
                                                                   const LaneOptions& options,
                                                                   ServerChoice server,
                                                                   memory::Shareable data) {
  auto shared = std::make_shared<SharedMemory>();
  shared->server = std::move(server);
  shared->data = std::move(data);
  RETURN_IF_ERROR(Start(shared->data, DataHeader()));
  ASSIGN_OR_RETURN(shared->mailbox, memory::CreateHost(layout.mailbox_bytes()));
  RETURN_IF_ERROR(Start(shared->mailbox, Mailbox{LayoutVersion(), RoutesInLine(options)}));

  RingSpec& spec = shared->spec;
  ASSIGN_OR_RETURN(spec, SpecOf(layout, options));
  const bool exchange = options.hidden_size != 0;
  if (exchange) {
    ASSIGN_OR_RETURN(shared->lifeline, Lifeline::Create());
  }
  const int64_t ring_bytes = RingLayout(spec.shape).bytes;
  shared->sources.resize(layout.sources());
  for (Source& source : shared->sources) {
    if (exchange && options.device.is_cuda() && !options.pinned) {
      ASSIGN_OR_RETURN(source.gpu_ring, memory::CreateVmm(ring_bytes, options.device));
      RETURN_IF_ERROR(Start(source.gpu_ring, Ring()));
      spec.gpu_ring_bytes = source.gpu_ring.region.size;
      spec.inputs_on_gpu = shared->data.region.device.is_cuda();
    }
    ASSIGN_OR_RETURN(source.ring, memory::CreateHost(ring_bytes));
    RETURN_IF_ERROR(Start(source.ring, Ring{spec}));
    source.ticket = transport::NewSecret();
  }
  return shared;
}

}  // namespace moeroute::lane
