#include "lane/client/counts.h"

#include <absl/strings/str_cat.h>

#include "lane/client/slowness.h"
#include "memory/host.h"

namespace moeroute::lane {

absl::StatusOr<std::unique_ptr<CountReader>> CountReader::Open(Endpoint& endpoint,
                                                               const OwnerState::Counts* counts) {
  std::unique_ptr<CountReader> reader(new CountReader);
  reader->device_ = endpoint.device();
  reader->on_device_ = counts;
  if (!endpoint.device().is_cuda()) return reader;
  ASSIGN_OR_RETURN(reader->stream_, kernels::NewStream(endpoint.device()));
  ASSIGN_OR_RETURN(const memory::Shareable copy, memory::CreateHost(sizeof(*counts)));
  RETURN_IF_ERROR(endpoint.AddressOf<void>(copy.region).status());
  reader->copy_ = copy.region.as<OwnerState::Counts>();
  return reader;
}

LaneStats CountReader::Read(const SharedMemory& memory) {
  const std::lock_guard lock(mutex_);
  if (device_.is_cuda()) {
    const kernels::DeviceScope scope(device_);
    cudaMemcpyAsync(copy_, on_device_, sizeof(*copy_), cudaMemcpyDeviceToHost, stream_.get());
    cudaStreamSynchronize(stream_.get());
  }
  const OwnerState::Counts& counts = device_.is_cuda() ? *copy_ : *on_device_;
  LaneStats stats = {.served = counts.served.Load(),
                     .resident = counts.resident.Load(),
                     .fallbacks = counts.fallbacks.Load(),
                     .refused = counts.refused.Load(),
                     .server_device = memory.server.name,
                     .why_cpu = memory.server.why_cpu,
                     .in_line = counts.in_line.Load()};
  const uint64_t missing = counts.missing.Load();
  for (int source = 0; source < std::ssize(memory.sources); ++source) {
    if ((missing >> source & 1) != 0) stats.missing_sources.push_back(source);
    stats.missed_steps.push_back(counts.missed[source].Load());
    const std::string_view why =
        Explain(memory.sources[source].ring.region.as<Ring>()->slowness.Load());
    if (stats.why_slow.empty() && !why.empty())
      stats.why_slow = absl::StrCat("source ", source, " ", why);
  }
  return stats;
}

}  // namespace moeroute::lane
