#pragma once

#include <absl/status/statusor.h>
#include <sys/stat.h>

#include <memory>
#include <string>

#include "memory/descriptor.h"
#include "transport/fork_guard.h"

namespace moeroute::server {

// A listening Unix socket, and its name in a folder.
class SocketFile {
 public:
  static absl::StatusOr<std::unique_ptr<SocketFile>> Listen(const std::string& path, int type,
                                                            mode_t mode);

  int fd() const { return socket_.get(); }
  // Unavailable if the name has gone, or is another file's now.
  absl::Status CheckName() const;
  // Leaves another's file alone.
  void RemoveName() const;

 private:
  SocketFile(std::string path, memory::Descriptor socket)
      : path_(std::move(path)), socket_(std::move(socket)) {}

  std::string path_;
  memory::Descriptor socket_;
  transport::ClosedInChildren not_inherited_{socket_.get()};
  struct stat file_ = {};
};

}  // namespace moeroute::server
