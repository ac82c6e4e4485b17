#pragma once

#include <absl/status/statusor.h>

#include <memory>
#include <string>
#include <thread>

#include "server/session.h"

namespace moeroute::server {

// Serves the session socket, whose protocol is in docs/rpc.md. A connection is a session.
class SessionListener {
 public:
  static absl::StatusOr<std::unique_ptr<SessionListener>> Start(const std::string& path,
                                                                Sessions& sessions);
  // Closes its sessions and removes the socket.
  ~SessionListener();

 private:
  SessionListener(std::string path, memory::Descriptor listener, memory::Descriptor stop,
                  Sessions& sessions);

  void Serve();
  void Accept();
  void Close(const Session& session);

  std::string path_;
  memory::Descriptor listener_;
  memory::Descriptor stop_;
  Sessions& sessions_;
  std::vector<std::shared_ptr<Session>> open_;
  std::thread thread_;
};

}  // namespace moeroute::server
