#include "lane/client/lifeline.h"

#include <sys/socket.h>

#include <array>

#include "memory/descriptor_socket.h"

namespace moeroute::lane {

absl::StatusOr<std::unique_ptr<Lifeline>> Lifeline::Create() {
  std::array<int, 2> ends = {};
  if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()) != 0)
    return absl::ErrnoToStatus(errno, "making a lane's lifeline");
  std::unique_ptr<Lifeline> lifeline(new Lifeline);
  lifeline->near_ = memory::Descriptor(ends[0]);
  lifeline->far_ = memory::Descriptor(ends[1]);
  lifeline->not_inherited_.emplace(ends[0]);
  return lifeline;
}

std::jthread Lifeline::Watch(memory::Descriptor far, std::function<void()> cut) {
  return std::jthread([far = std::move(far), cut = std::move(cut)](const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      if (memory::AwaitHangUp(far, absl::Milliseconds(20))) return cut();
    }
  });
}

}  // namespace moeroute::lane
