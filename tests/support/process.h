// Child processes for tests and benchmarks.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <cstdio>
#include <functional>
#include <string>
#include <vector>

namespace moeroute::test {

// Whether `condition` comes true within some seconds.
bool Eventually(const std::function<bool()>& condition);

// The program is $MOEROUTE_SERVER, or else the one beside this one.
std::string ServerProgram();

// Stopped by SIGTERM when this goes, or when its parent dies.
class Process {
 public:
  // `settings` are NAME=VALUE, and come before this process's own environment.
  explicit Process(std::vector<std::string> command, std::vector<std::string> settings = {});
  Process(const Process&) = delete;
  ~Process();

  // Reads its output up to a line that holds `marker`, and returns the rest of that line.
  std::string AwaitLine(const std::string& marker);
  // Returns the status as waitpid() gives it. Signal 0 only waits.
  int Stop(int signal);
  // Returns once none of its threads runs.
  void Freeze() const;
  void Thaw() const;

  // Makes its allocations fail past so many bytes in all.
  void CapMemory(uint64_t bytes) const;

  int OpenDescriptors() const;
  int MappedMemfds() const;
  double ResidentMebibytes() const;
  double CpuSeconds() const;

 private:
  void Signal(int signal) const;

  pid_t pid_ = -1;
  FILE* output_ = nullptr;
};

class TemporaryFolder {
 public:
  TemporaryFolder();
  TemporaryFolder(const TemporaryFolder&) = delete;
  ~TemporaryFolder();

  const std::string& path() const { return path_; }

 private:
  std::string path_ = "/tmp/moeroute-test-XXXXXX";  // Short enough for a socket.
};

// moeroute-server on a Unix socket and a loopback port.
class ServerProcess : private TemporaryFolder, public Process {
 public:
  // With `socket`, it listens there rather than in a new folder. `limits` are prlimit's flags.
  explicit ServerProcess(const std::string& devices, const std::string& socket = "",
                         std::vector<std::string> settings = {},
                         std::vector<std::string> flags = {},
                         const std::vector<std::string>& limits = {});

  const std::string unix_address;
  const std::string tcp_address;
};

}  // namespace moeroute::test
