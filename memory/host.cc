#include "memory/host.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include <system_error>

#include "kernels/status.h"

namespace moeroute::memory {

absl::StatusOr<Shareable> CreateHost(uint64_t size) {
  Descriptor descriptor(memfd_create("moeroute", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  int error =
      descriptor.valid() ? posix_fallocate(descriptor.get(), 0, static_cast<off_t>(size)) : errno;
  if (error == 0 && fcntl(descriptor.get(), F_ADD_SEALS, F_SEAL_SHRINK) != 0) error = errno;
  if (error != 0) {
    return absl::ErrnoToStatus(error, absl::StrCat("creating ", size, " bytes of shared memory"));
  }
  ASSIGN_OR_RETURN(Region region, ImportHost(descriptor, size));
  return Shareable{std::move(region), std::move(descriptor)};
}

absl::StatusOr<Region> ImportHost(const Descriptor& descriptor, uint64_t size) {
  const int fd = descriptor.get();
  const int seals = fcntl(fd, F_GET_SEALS);
  if (seals < 0 || (seals & F_SEAL_SHRINK) == 0) {
    return Invalid("descriptor_id must name a memfd sealed with F_SEAL_SHRINK, got %s",
                   seals < 0 ? "another kind of file" : "one without that seal");
  }
  // With huge pages, touching a hole that the peer punched can fault.
  struct statfs file_system = {};
  if (fstatfs(fd, &file_system) == 0 && file_system.f_type == HUGETLBFS_MAGIC) {
    return Invalid("descriptor_id must name a memfd of ordinary pages, got one with MFD_HUGETLB");
  }
  struct stat file = {};
  if (fstat(fd, &file) != 0 || size > static_cast<uint64_t>(file.st_size)) {
    return Invalid("size_bytes must be at most the size of the memfd (%d), got %d", file.st_size,
                   size);
  }
  void* data = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  if (data == MAP_FAILED && errno == ENOMEM)
    return absl::ErrnoToStatus(errno, absl::StrCat("mapping ", size, " bytes of shared memory"));
  if (data == MAP_FAILED) {
    return Invalid("descriptor_id must name a memfd that can be mapped for writing, got: %s",
                   std::system_category().message(errno));
  }
  return Region{{data, [size](void* mapped) { munmap(mapped, size); }}, size, Device::Cpu()};
}

}  // namespace moeroute::memory
