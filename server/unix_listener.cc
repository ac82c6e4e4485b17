#include "server/unix_listener.h"

#include <absl/strings/numbers.h>
#include <absl/strings/strip.h>
#include <absl/time/clock.h>
#include <grpcpp/server_posix.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <algorithm>
#include <filesystem>
#include <system_error>

#include "kernels/status.h"
#include "lane/server/logger.h"
#include "memory/descriptor_socket.h"
#include "transport/secret.h"

namespace moeroute::server {
namespace {

using memory::Descriptor;

constexpr int kBetweenLooksMs = 1000;

// Answers a descriptor with its id, a claim with what it asks for, and all else with 0.
// Fails if the session is over.
absl::Status AnswerPacket(Session& session, Tickets& tickets) {
  ASSIGN_OR_RETURN(memory::Packet packet, memory::Receive(*session.socket, absl::ZeroDuration()));
  if (!packet.descriptor.valid()) {
    std::string_view text = packet.bytes;
    uint64_t id = 0;
    if (absl::ConsumePrefix(&text, transport::kWithdraw) && absl::SimpleAtoi(text, &id))
      session.descriptors.Remove(id).IgnoreError();
    const std::shared_ptr<Descriptor> offered = tickets.Find(packet.bytes);
    return offered != nullptr ? memory::Send(*session.socket, "1", offered->get())
                              : memory::Send(*session.socket, "0");
  }
  const auto keep = [&] { return std::make_shared<Descriptor>(std::move(packet.descriptor)); };
  return memory::Send(*session.socket, absl::StrCat(session.descriptors.Add(0, keep).value_or(0)));
}

// Others who are allowed in must be able to reach the sockets, though not to list or replace them.
absl::Status MakeFolder(const std::filesystem::path& folder, bool shared) {
  std::error_code error;
  if (std::filesystem::create_directories(folder, error))
    chmod(folder.c_str(), S_IRWXU | (shared ? S_IXGRP | S_IXOTH : 0));
  return absl::ErrnoToStatus(error.value(), "cannot make " + folder.string());
}

}  // namespace

absl::StatusOr<std::unique_ptr<UnixListener>> UnixListener::Start(const transport::Address& address,
                                                                  const std::vector<uint32_t>& uids,
                                                                  grpc::Server& grpc,
                                                                  Sessions& sessions, Lost lost) {
  std::unique_ptr<UnixListener> self(new UnixListener(uids, grpc, sessions, std::move(lost)));
  self->uids_.insert(self->uids_.end(), {0, geteuid()});
  self->stop_ = Descriptor(eventfd(0, EFD_CLOEXEC));
  if (!self->stop_.valid()) return absl::ErrnoToStatus(errno, "eventfd");
  RETURN_IF_ERROR(MakeFolder(std::filesystem::path(address.path).parent_path(), !uids.empty()));
  const mode_t mode = uids.empty() ? 0600 : 0666;
  ASSIGN_OR_RETURN(self->for_sessions_,
                   SocketFile::Listen(address.SessionPath(), SOCK_SEQPACKET, mode));
  ASSIGN_OR_RETURN(self->for_calls_, SocketFile::Listen(address.path, SOCK_STREAM, mode));
  self->thread_ = std::thread(&UnixListener::Serve, self.get());
  return self;
}

UnixListener::~UnixListener() {
  StopAccepting();
  eventfd_write(stop_.get(), 1);
  if (thread_.joinable()) thread_.join();
  for (const std::shared_ptr<Session>& session : open_) Close(*session);
}

void UnixListener::StopAccepting() {
  const std::lock_guard lock(mutex_);
  accepting_ = false;
  for (const SocketFile* file : {for_sessions_.get(), for_calls_.get()}) {
    if (file != nullptr) file->RemoveName();
  }
}

void UnixListener::CheckNames() {
  const std::lock_guard lock(mutex_);
  absl::Status named = for_calls_->CheckName();
  named.Update(for_sessions_->CheckName());
  if (!named.ok() && accepting_ && lost_) std::exchange(lost_, nullptr)(named);
}

void UnixListener::Serve() {
  while (true) {
    if (!spare_.valid()) spare_ = Descriptor(eventfd(0, EFD_CLOEXEC));
    CheckNames();
    std::vector<pollfd> watched;
    watched.reserve(open_.size() + 3);
    for (const auto& session : open_) watched.push_back({session->socket->get(), POLLIN, 0});
    const pollfd& caller = watched.emplace_back(for_calls_->fd(), POLLIN, 0);
    const pollfd& arrival = watched.emplace_back(for_sessions_->fd(), POLLIN, 0);
    const pollfd& stop = watched.emplace_back(stop_.get(), POLLIN, 0);
    poll(watched.data(), watched.size(), kBetweenLooksMs);
    if (stop.revents != 0) return;
    for (size_t i = 0; i < open_.size(); ++i) {
      if (watched[i].revents == 0 || AnswerPacket(*open_[i], sessions_.tickets()).ok()) continue;
      Close(*std::exchange(open_[i], nullptr));
    }
    std::erase(open_, nullptr);
    if (caller.revents != 0) Accept(*for_calls_);
    if (arrival.revents != 0) Accept(*for_sessions_);
  }
}

void UnixListener::Accept(const SocketFile& listener) {
  const auto accept = [&] {
    return Descriptor(accept4(listener.fd(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
  };
  const bool for_calls = &listener == for_calls_.get();
  if (Descriptor connection = accept(); connection.valid())
    return Admit(std::move(connection), for_calls);
  const absl::Status failure = absl::ErrnoToStatus(errno, "the server cannot accept a connection");
  Logger().warn("{}", failure.message());
  spare_ = Descriptor();
  const Descriptor refused = accept();
  if (!refused.valid()) {
    absl::SleepFor(absl::Milliseconds(100));  // It stays queued: do not spin on it.
  } else if (!for_calls) {
    memory::Send(refused, transport::Refusal(failure)).IgnoreError();
  }
}

void UnixListener::Admit(Descriptor connection, bool for_calls) {
  ucred peer = {};
  socklen_t size = sizeof(peer);
  const std::lock_guard lock(mutex_);
  if (!accepting_ || getsockopt(connection.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0)
    return;
  absl::StatusOr<std::shared_ptr<Session>> session = absl::PermissionDeniedError(
      absl::StrCat("a client's uid must be the server's or in its allow_uids, got ", peer.uid));
  if (std::ranges::find(uids_, peer.uid) != uids_.end()) {
    if (for_calls) return grpc::AddInsecureChannelFromFd(&grpc_, connection.Release());
    session = sessions_.Open(connection, peer.pid);
  }
  if (!session.ok()) {
    Logger().warn("refused pid {}: {}", peer.pid, session.status().message());
    if (!for_calls) memory::Send(connection, transport::Refusal(session.status())).IgnoreError();
    return;
  }
  open_.push_back(*session);
  Logger().debug("session {} opened by pid {}, uid {}", (*session)->id, peer.pid, peer.uid);
  // A client that has gone already is noticed by the next poll.
  memory::Send(*(*session)->socket, (*session)->token).IgnoreError();
}

void UnixListener::Close(const Session& session) {
  Logger().debug("session {} closed", session.id);
  sessions_.Close(session);
}

}  // namespace moeroute::server
