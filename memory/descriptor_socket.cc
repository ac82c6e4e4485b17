#include "memory/descriptor_socket.h"

#include <absl/time/clock.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <filesystem>
#include <system_error>

#include "kernels/status.h"

namespace moeroute::memory {
namespace {

absl::Status Unreachable(std::string_view doing) {
  return absl::UnavailableError(absl::StrCat(doing, ": ", std::system_category().message(errno)));
}

// `attach` is bind or connect.
absl::StatusOr<Descriptor> Open(const std::string& path, int type, decltype(&connect) attach,
                                std::string_view doing) {
  sockaddr_un address = {.sun_family = AF_UNIX};
  if (path.size() >= sizeof(address.sun_path)) {
    return Invalid("a socket's path must have at most %d bytes, got %d in %s",
                   sizeof(address.sun_path) - 1, path.size(), path);
  }
  path.copy(address.sun_path, path.size());
  Descriptor opened(socket(AF_UNIX, type | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (!opened.valid()) return absl::ErrnoToStatus(errno, absl::StrCat(doing, path));
  if (attach(opened.get(), reinterpret_cast<sockaddr*>(&address), sizeof(address)) != 0) {
    return Unreachable(absl::StrCat(doing, path));
  }
  return opened;
}

bool Await(const Descriptor& socket, int16_t events, absl::Duration timeout) {
  const absl::Time deadline = absl::Now() + timeout;
  pollfd watched = {socket.get(), events, 0};
  return TEMP_FAILURE_RETRY(
             poll(&watched, 1,
                  std::clamp<int64_t>(absl::ToInt64Milliseconds(deadline - absl::Now()), 0,
                                      INT32_MAX))) > 0;
}

struct Message {
  Message(char* bytes, size_t size) : part{bytes, size} {}
  Message(const Message&) = delete;

  iovec part;
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control = {};
  // Room for exactly one descriptor: the kernel closes any that do not fit.
  msghdr header = {.msg_iov = &part,
                   .msg_iovlen = 1,
                   .msg_control = control.data(),
                   .msg_controllen = CMSG_LEN(sizeof(int))};
};

}  // namespace

absl::StatusOr<Descriptor> Listen(const std::string& path, int type) {
  std::error_code ignored;
  if (std::filesystem::is_socket(path, ignored)) {
    if (Open(path, type, connect, "").ok() || errno != ECONNREFUSED)
      return absl::AlreadyExistsError(absl::StrCat("another server is listening on ", path));
    std::filesystem::remove(path, ignored);
  }
  ASSIGN_OR_RETURN(Descriptor listener, Open(path, type, bind, "cannot listen on "));
  if (listen(listener.get(), SOMAXCONN) != 0) return Unreachable("cannot listen on " + path);
  return listener;
}

absl::StatusOr<Descriptor> Connect(const std::string& path) {
  return Open(path, SOCK_SEQPACKET, connect, "cannot connect to ");
}

absl::Status Send(const Descriptor& socket, std::string_view bytes, int descriptor) {
  Message message(const_cast<char*>(bytes.data()), bytes.size());
  cmsghdr* rights = CMSG_FIRSTHDR(&message.header);
  rights->cmsg_len = CMSG_LEN(sizeof(int));
  rights->cmsg_level = SOL_SOCKET;
  rights->cmsg_type = SCM_RIGHTS;
  std::memcpy(CMSG_DATA(rights), &descriptor, sizeof(int));
  message.header.msg_controllen = descriptor < 0 ? 0 : message.control.size();
  if (sendmsg(socket.get(), &message.header, MSG_NOSIGNAL | MSG_DONTWAIT) < 0) {
    return Unreachable("cannot write to the session socket");
  }
  return absl::OkStatus();
}

absl::StatusOr<Packet> Receive(const Descriptor& socket, absl::Duration timeout) {
  if (!Await(socket, POLLIN, timeout)) {
    return absl::DeadlineExceededError("no answer on the session socket");
  }
  Packet packet = {std::string(128, '\0')};
  Message message(packet.bytes.data(), packet.bytes.size());
  const ssize_t size = recvmsg(socket.get(), &message.header, MSG_CMSG_CLOEXEC | MSG_DONTWAIT);
  if (size < 0) return Unreachable("cannot read the session socket");
  const cmsghdr* rights = CMSG_FIRSTHDR(&message.header);
  if (rights != nullptr && rights->cmsg_type == SCM_RIGHTS &&
      rights->cmsg_len == CMSG_LEN(sizeof(int))) {
    int descriptor = -1;
    std::memcpy(&descriptor, CMSG_DATA(rights), sizeof(int));
    packet.descriptor = Descriptor(descriptor);
  }
  if (size == 0) return absl::UnavailableError("the session socket was closed");
  packet.bytes.resize(size);
  return packet;
}

bool AwaitHangUp(const Descriptor& socket, absl::Duration timeout) {
  return Await(socket, POLLRDHUP, timeout);
}

}  // namespace moeroute::memory
