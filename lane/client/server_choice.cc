#include "lane/client/server_choice.h"

#include <algorithm>

#include "kernels/cuda/runtime.h"
#include "memory/cuda_vmm.h"
#include "memory/host.h"

namespace moeroute::lane {
namespace {

// It is the CPU unless there is a GPU to be had.
absl::StatusOr<ServerChoice> ChooseServer(Device own, bool has_gates, const std::string& asked_uuid,
                                          const transport::Link& link) {
  const v1::Device* const same = own.is_cuda() ? link.OnServer(own) : nullptr;
  const v1::Device* chosen = same;
  if (!asked_uuid.empty()) {
    const auto found = std::ranges::find(link.devices(), asked_uuid, &v1::Device::uuid);
    if (found == link.devices().end())
      return absl::NotFoundError("device_uuid must be one of the server's, got " + asked_uuid);
    chosen = &*found;
  } else if (own.is_cuda() && same == nullptr && !link.devices().empty()) {
    chosen = &link.devices()[0];
  }
  if (chosen == nullptr || chosen->context().empty())
    return ServerChoice{.why_cpu =
                            own.is_cuda() ? "the server's device for this lane is not a GPU" : ""};
  if (has_gates && chosen->kind() != kernels::KindOf(own)) {
    return ServerChoice{.why_cpu =
                            own.is_cuda() ? "the server's GPU would give a gate other bits" : ""};
  }
  if (chosen == same && same->context() != kernels::ContextName(own)) {
    return ServerChoice{
        .why_cpu =
            "the client and the server would take turns on the GPU; embed the server, "
            "or run both under MPS"};
  }
  return ServerChoice{chosen->name(), chosen->uuid(), own.is_cuda() && chosen != same};
}

absl::StatusOr<memory::Shareable> CreateData(int64_t bytes, const LaneOptions& options,
                                             transport::Link& link, ServerChoice& server) {
  if (options.device.is_cuda() && !server.uuid.empty() && !options.pinned) {
    ASSIGN_OR_RETURN(memory::Shareable data, memory::CreateVmm(bytes, options.device));
    // Only the server can tell whether its GPU reaches this one.
    if (!server.on_peer || RegisterData(data, server, link).ok()) return data;
  }
  server.on_peer = false;
  return memory::CreateHost(bytes);
}

}  // namespace

absl::StatusOr<uint64_t> RegisterData(const memory::Shareable& data, const ServerChoice& server,
                                      transport::Link& link) {
  return link.Register(data.descriptor, data.region.size,
                       data.region.device.is_cuda() ? server.uuid : "", server.on_peer);
}

absl::StatusOr<std::shared_ptr<SharedMemory>> CreateSharedMemory(const Layout& layout,
                                                                 const LaneOptions& options,
                                                                 const std::string& asked_uuid,
                                                                 transport::Link& link) {
  ASSIGN_OR_RETURN(ServerChoice server,
                   ChooseServer(options.device, layout.has_gates(), asked_uuid, link));
  ASSIGN_OR_RETURN(memory::Shareable data, CreateData(layout.bytes(), options, link, server));
  return SharedMemory::Create(layout, options, std::move(server), std::move(data));
}

}  // namespace moeroute::lane
