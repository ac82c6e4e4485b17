#include "client/python/native/heartbeat.h"

#include <fcntl.h>
#include <sys/socket.h>

#include <cerrno>
#include <chrono>
#include <system_error>
#include <thread>

#include "memory/descriptor.h"

namespace moeroute::python {

void StartHeartbeat(int socket) {
  memory::Descriptor own(fcntl(socket, F_DUPFD_CLOEXEC, 0));
  if (!own.valid()) throw std::system_error(errno, std::generic_category(), "starting a heartbeat");
  std::thread([own = std::move(own)] {
    while (send(own.get(), "", 1, MSG_NOSIGNAL | MSG_DONTWAIT) == 1 || errno == EAGAIN)
      std::this_thread::sleep_for(std::chrono::seconds(1));
  }).detach();
}

}  // namespace moeroute::python
