// An input is packets for the session socket, with descriptors of many kinds, which are then
// registered as buffers.
#include <absl/strings/numbers.h>
#include <fcntl.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/socket.h>

#include "memory/descriptor_socket.h"
#include "memory/host.h"
#include "tests/fuzz/rig.h"
#include "tests/fuzz/targets.h"

namespace moeroute::test {
namespace {

using memory::Descriptor;

constexpr absl::Duration kPatience = absl::Seconds(20);

struct Header {
  uint8_t kind;
  uint8_t copies;  // Of the descriptor.
  uint16_t length;
  uint32_t size;  // That is declared.
};

Descriptor DescriptorOf(int kind) {
  if (kind == 0) return OrDie(memory::CreateHost(4096)).descriptor;
  if (kind == 1) return Descriptor(eventfd(0, 0));
  if (kind == 2) return Descriptor(open("/dev/zero", O_RDONLY));
  if (kind == 3) return Descriptor(socket(AF_UNIX, SOCK_STREAM, 0));
  Descriptor file(memfd_create("fuzz", MFD_ALLOW_SEALING));
  PCHECK(ftruncate(file.get(), 100) == 0 && fcntl(file.get(), F_ADD_SEALS, (kind - 4) % 16) == 0);
  return file;
}

void SendPacket(const Descriptor& socket, const Header& header, std::string bytes) {
  const Descriptor attached = DescriptorOf(header.kind);
  const std::vector<int> copies(header.copies % 4, attached.get());
  alignas(cmsghdr) std::array<char, CMSG_SPACE(4 * sizeof(int))> control = {};
  iovec part = {bytes.data(), bytes.size()};
  msghdr message = {.msg_iov = &part, .msg_iovlen = 1, .msg_control = control.data()};
  if (!copies.empty()) {
    message.msg_controllen = CMSG_SPACE(copies.size() * sizeof(int));
    *CMSG_FIRSTHDR(&message) = {CMSG_LEN(copies.size() * sizeof(int)), SOL_SOCKET, SCM_RIGHTS};
    std::memcpy(CMSG_DATA(CMSG_FIRSTHDR(&message)), copies.data(), copies.size() * sizeof(int));
  }
  sendmsg(socket.get(), &message, MSG_NOSIGNAL);
}

bool Run(std::string_view input) {
  server::Parts& server = FuzzedServer();
  const Descriptor socket =
      OrDie(memory::Connect(OrDie(transport::Address::Parse(server.addresses[0])).SessionPath()));
  v1::RegisterBufferRequest request;
  request.set_session_token(OrDie(memory::Receive(socket, kPatience)).bytes);
  bool accepted = false;
  while (!input.empty()) {
    const auto header = Take<Header>(input);
    const std::string bytes(input.substr(0, header.length));
    input.remove_prefix(bytes.size());
    SendPacket(socket, header, bytes);
    const auto answer = memory::Receive(socket, kPatience);
    if (bytes.empty()) break;  // That reads as the end.
    uint64_t id = 0;
    CHECK(absl::SimpleAtoi(answer.value().bytes, &id));
    if (header.size == 0) continue;
    request.set_descriptor_id(id);
    request.set_size_bytes(header.size);
    server::Call context;
    v1::RegisterBufferResponse response;
    if (!server.service.RegisterBuffer(context, request, response).ok()) continue;
    const auto session = OrDie(server.sessions.Find("", request.session_token()));
    OrDie(session->buffers.Find(response.buffer_id()))->region.as<char>()[header.size - 1] = 1;
    accepted = true;
  }
  shutdown(socket.get(), SHUT_WR);
  CHECK(memory::AwaitHangUp(socket, kPatience)) << "the server has kept something of the session";
  return accepted;
}

std::vector<std::string> Seeds() {
  const auto packet = [](Header header) {
    return std::string(reinterpret_cast<const char*>(&header), sizeof(header)) +
           std::string(header.length, 'a');
  };
  return {packet({0, 1, 1, 4096}),
          packet({0, 0, 32, 0}) + packet({6, 3, 200, 100}) + packet({1, 1, 1, 8})};
}

}  // namespace

FuzzTarget SessionSocket() { return {Run, Seeds}; }

}  // namespace moeroute::test
