#pragma once

#include <string>
#include <vector>

#include "lane/client/lifeline.h"
#include "lane/options.h"
#include "lane/protocol/layout.h"
#include "memory/region.h"

namespace moeroute::lane {

// Which of a server's devices serves a lane.
struct ServerChoice {
  std::string name = "cpu";
  std::string uuid;      // Empty for the CPU.
  bool on_peer = false;  // The data is on another GPU than the server's.
  std::string why_cpu;
};

// All that a lane's owner shares with its server and its sources.
struct SharedMemory {
  struct Source {
    memory::Shareable ring;
    memory::Shareable gpu_ring;  // Only an exchange on a GPU has it.
    std::string ticket;
  };

  // `data` is of layout.bytes(), on the lane's GPU or on the host.
  static absl::StatusOr<std::shared_ptr<SharedMemory>> Create(const Layout& layout,
                                                              const LaneOptions& options,
                                                              ServerChoice server,
                                                              memory::Shareable data);

  // Whether the server has the lane's kind of device, and reaches the hidden states.
  bool ServesGates(Device own) const {
    return !own.is_cuda() ||
           (!server.uuid.empty() && (spec.gpu_ring_bytes == 0 || spec.inputs_on_gpu));
  }
  Mailbox& header() const { return *mailbox.region.as<Mailbox>(); }

  ServerChoice server;
  memory::Shareable mailbox;
  memory::Shareable data;
  RingSpec spec;
  std::vector<Source> sources;
  std::unique_ptr<Lifeline> lifeline;  // An exchange's.
};

// An exchange on a GPU waits for no answer, so its server may miss a step altogether.
inline bool RoutesInLine(const LaneOptions& options) {
  return options.device.is_cuda() && options.hidden_size != 0;
}

// Refuses options that no lane with this layout can have.
absl::Status CheckOptions(const Layout& layout, const LaneOptions& options);

}  // namespace moeroute::lane
