#include "server/session_listener.h"

#include <absl/time/clock.h>
#include <poll.h>
#include <spdlog/spdlog.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include <system_error>

#include "kernels/status.h"
#include "memory/descriptor_socket.h"

namespace moeroute::server {
namespace {

using memory::Descriptor;

// Answers a descriptor with its id, a ticket with its ring, and either with 0 if it cannot. Fails
// if the session is over.
absl::Status AnswerPacket(Session& session, Tickets& tickets) {
  ASSIGN_OR_RETURN(memory::Packet packet, memory::Receive(*session.socket, absl::ZeroDuration()));
  if (!packet.descriptor.valid()) {
    const std::shared_ptr<Descriptor> ring = tickets.Find(packet.bytes);
    return ring != nullptr ? memory::Send(*session.socket, "1", ring->get())
                           : memory::Send(*session.socket, "0");
  }
  const auto keep = [&] { return std::make_shared<Descriptor>(std::move(packet.descriptor)); };
  return memory::Send(*session.socket, absl::StrCat(session.descriptors.Add(0, keep).value_or(0)));
}

}  // namespace

absl::StatusOr<std::unique_ptr<SessionListener>> SessionListener::Start(const std::string& path,
                                                                        Sessions& sessions) {
  Descriptor stop(eventfd(0, EFD_CLOEXEC));
  if (!stop.valid()) return absl::ErrnoToStatus(errno, "eventfd");
  ASSIGN_OR_RETURN(Descriptor listener, memory::Listen(path));
  return std::unique_ptr<SessionListener>(
      new SessionListener(path, std::move(listener), std::move(stop), sessions));
}

SessionListener::SessionListener(std::string path, Descriptor listener, Descriptor stop,
                                 Sessions& sessions)
    : path_(std::move(path)),
      listener_(std::move(listener)),
      stop_(std::move(stop)),
      sessions_(sessions),
      thread_([this] { Serve(); }) {}

SessionListener::~SessionListener() {
  unlink(path_.c_str());
  eventfd_write(stop_.get(), 1);
  thread_.join();
  for (const std::shared_ptr<Session>& session : open_) Close(*session);
}

void SessionListener::Serve() {
  while (true) {
    std::vector<pollfd> watched;
    watched.reserve(open_.size() + 2);
    for (const auto& session : open_) watched.push_back({session->socket->get(), POLLIN, 0});
    const pollfd& arrival = watched.emplace_back(listener_.get(), POLLIN, 0);
    const pollfd& stop = watched.emplace_back(stop_.get(), POLLIN, 0);
    poll(watched.data(), watched.size(), -1);
    if (stop.revents != 0) return;
    for (size_t i = 0; i < open_.size(); ++i) {
      if (watched[i].revents == 0 || AnswerPacket(*open_[i], sessions_.tickets()).ok()) continue;
      Close(*std::exchange(open_[i], nullptr));
    }
    std::erase(open_, nullptr);
    if (arrival.revents != 0) Accept();
  }
}

void SessionListener::Accept() {
  Descriptor connection(accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC));
  if (!connection.valid()) {
    // Out of descriptors, the connection stays queued: do not spin on it.
    spdlog::warn("cannot accept a session: {}", std::system_category().message(errno));
    absl::SleepFor(absl::Milliseconds(100));
    return;
  }
  const Session& session = *open_.emplace_back(sessions_.Open(std::move(connection)));
  spdlog::debug("session {} opened", session.socket->get());
  // A client that has gone already is noticed by the next poll.
  memory::Send(*session.socket, session.token).IgnoreError();
}

void SessionListener::Close(const Session& session) {
  spdlog::debug("session {} closed", session.socket->get());
  sessions_.Close(session);
}

}  // namespace moeroute::server
