#include "server/socket_file.h"

#include "kernels/status.h"
#include "memory/descriptor_socket.h"

namespace moeroute::server {

absl::StatusOr<std::unique_ptr<SocketFile>> SocketFile::Listen(const std::string& path, int type,
                                                               mode_t mode) {
  ASSIGN_OR_RETURN(memory::Descriptor socket, memory::Listen(path, type));
  std::unique_ptr<SocketFile> self(new SocketFile(path, std::move(socket)));
  if (chmod(path.c_str(), mode) != 0 || stat(path.c_str(), &self->file_) != 0)
    return absl::ErrnoToStatus(errno, "cannot listen on " + path);
  return self;
}

absl::Status SocketFile::CheckName() const {
  // The open socket keeps its inode from being used again.
  struct stat now = {};
  if (stat(path_.c_str(), &now) == 0 && now.st_dev == file_.st_dev && now.st_ino == file_.st_ino)
    return absl::OkStatus();
  return absl::UnavailableError(absl::StrCat(
      "the socket ", path_,
      " has been removed or replaced, so no new client can reach this server: restart it"));
}

void SocketFile::RemoveName() const {
  if (CheckName().ok()) unlink(path_.c_str());
}

}  // namespace moeroute::server
