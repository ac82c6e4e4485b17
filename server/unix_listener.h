#pragma once

#include <absl/status/statusor.h>
#include <grpcpp/server.h>

#include <functional>
#include <memory>
#include <string>
#include <thread>

#include "server/session.h"
#include "server/socket_file.h"
#include "transport/address.h"

namespace moeroute::server {

// Listens on a Unix address's two sockets, and checks each peer's uid. It hands a connection to the
// first to gRPC. One to the second is a session, whose protocol is in docs/rpc.md.
class UnixListener {
 public:
  using Lost = std::function<void(const absl::Status&)>;

  // `uids` are allowed beside root and this process's own. `lost` is called once, on the
  // listener's thread, if a socket loses its name.
  static absl::StatusOr<std::unique_ptr<UnixListener>> Start(const transport::Address& address,
                                                             const std::vector<uint32_t>& uids,
                                                             grpc::Server& grpc, Sessions& sessions,
                                                             Lost lost);
  // Closes its sessions.
  ~UnixListener();

  // Removes the sockets, so that another server can have the address. Sessions go on.
  void StopAccepting();

 private:
  UnixListener(std::vector<uint32_t> uids, grpc::Server& grpc, Sessions& sessions, Lost lost)
      : uids_(std::move(uids)), grpc_(grpc), sessions_(sessions), lost_(std::move(lost)) {}

  void Serve();
  void CheckNames();
  void Accept(const SocketFile& listener);
  void Admit(memory::Descriptor connection, bool for_calls);
  void Close(const Session& session);

  std::vector<uint32_t> uids_;
  grpc::Server& grpc_;
  Sessions& sessions_;
  Lost lost_;
  std::mutex mutex_;
  bool accepting_ = true;
  std::unique_ptr<SocketFile> for_calls_;
  std::unique_ptr<SocketFile> for_sessions_;
  memory::Descriptor stop_;
  memory::Descriptor spare_;  // Given up to tell a client that there are no more.
  std::vector<std::shared_ptr<Session>> open_;
  std::thread thread_;
};

}  // namespace moeroute::server
