#include "tests/support/process.h"

#include <absl/log/check.h>
#include <absl/log/log.h>
#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <absl/time/clock.h>
#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <iterator>

namespace moeroute::test {
namespace {

namespace fs = std::filesystem;

std::vector<std::string> ServerCommand(const std::string& devices, const std::string& socket,
                                       std::vector<std::string> flags,
                                       const std::vector<std::string>& limits) {
  flags.insert(flags.begin(),
               {ServerProgram(), "--devices=" + devices, "--listen=" + socket + ",127.0.0.1:0"});
  flags.insert(flags.begin(), limits.begin(), limits.end());
  if (!limits.empty()) flags.insert(flags.begin(), "/usr/bin/prlimit");
  return flags;
}

fs::path Proc(pid_t pid, const char* file) {
  return fs::path("/proc") / std::to_string(pid) / file;
}

std::vector<std::string> Words(const fs::path& path) {
  std::ifstream file(path);
  return {std::istream_iterator<std::string>(file), {}};
}

std::vector<char*> Pointers(std::vector<std::string>& texts) {
  std::vector<char*> pointers(texts.size() + 1, nullptr);
  std::ranges::transform(texts, pointers.begin(), [](std::string& text) { return text.data(); });
  return pointers;
}

}  // namespace

bool Eventually(const std::function<bool()>& condition) {
  const absl::Time deadline = absl::Now() + absl::Seconds(20);
  while (!condition()) {
    if (absl::Now() > deadline) return false;
    absl::SleepFor(absl::Milliseconds(2));
  }
  return true;
}

std::string ServerProgram() {
  const char* named = std::getenv("MOEROUTE_SERVER");
  if (named != nullptr) return named;
  return fs::read_symlink("/proc/self/exe").replace_filename("moeroute-server");
}

Process::Process(std::vector<std::string> command, std::vector<std::string> settings) {
  for (char** setting = environ; *setting != nullptr; ++setting) settings.emplace_back(*setting);
  const std::vector<char*> arguments = Pointers(command);
  const std::vector<char*> environment = Pointers(settings);
  std::array<int, 2> ends = {};
  PCHECK(pipe2(ends.data(), O_CLOEXEC) == 0);
  pid_ = fork();
  PCHECK(pid_ >= 0);
  if (pid_ == 0) {
    prctl(PR_SET_PDEATHSIG, SIGTERM);
    dup2(ends[1], STDOUT_FILENO);
    execve(arguments[0], arguments.data(), environment.data());
    _exit(127);
  }
  close(ends[1]);
  output_ = fdopen(ends[0], "r");
}

Process::~Process() {
  if (pid_ > 0) Stop(SIGTERM);
  std::fclose(output_);
}

std::string Process::AwaitLine(const std::string& marker) {
  std::string seen;
  for (std::array<char, 1024> line = {};
       std::fgets(line.data(), line.size(), output_) != nullptr;) {
    seen += line.data();
    const size_t at = seen.find(marker);
    if (at == std::string::npos) continue;
    return std::string(absl::StripAsciiWhitespace(seen.substr(at + marker.size())));
  }
  LOG(FATAL) << "the child ended without printing \"" << marker << "\": " << seen;
}

void Process::Signal(int signal) const {
  // To kill(), -1 means every process of the user.
  CHECK_GT(pid_, 0) << "it was stopped before";
  kill(pid_, signal);
}

int Process::Stop(int signal) {
  Signal(signal);
  Thaw();
  int status = 0;
  waitpid(std::exchange(pid_, -1), &status, 0);
  return status;
}

void Process::Freeze() const {
  Signal(SIGSTOP);
  waitpid(pid_, nullptr, WUNTRACED);
}

void Process::Thaw() const { Signal(SIGCONT); }

void Process::CapMemory(uint64_t bytes) const {
  const rlimit cap = {bytes, bytes};
  PCHECK(prlimit(pid_, RLIMIT_DATA, &cap, nullptr) == 0);
}

int Process::OpenDescriptors() const {
  return static_cast<int>(std::distance(fs::directory_iterator(Proc(pid_, "fd")), {}));
}

int Process::MappedMemfds() const {
  return static_cast<int>(std::ranges::count_if(
      Words(Proc(pid_, "maps")),
      [](const std::string& word) { return absl::StrContains(word, "memfd:moeroute"); }));
}

double Process::ResidentMebibytes() const {
  return std::stod(Words(Proc(pid_, "statm")).at(1)) * getpagesize() / (1 << 20);
}

double Process::CpuSeconds() const {
  const std::vector<std::string> stat = Words(Proc(pid_, "stat"));
  return (std::stod(stat.at(13)) + std::stod(stat.at(14))) /
         static_cast<double>(sysconf(_SC_CLK_TCK));
}

TemporaryFolder::TemporaryFolder() { PCHECK(mkdtemp(path_.data()) != nullptr); }

TemporaryFolder::~TemporaryFolder() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

ServerProcess::ServerProcess(const std::string& devices, const std::string& socket,
                             std::vector<std::string> settings, std::vector<std::string> flags,
                             const std::vector<std::string>& limits)
    : Process(ServerCommand(devices, socket.empty() ? "unix:" + path() + "/s.sock" : socket,
                            std::move(flags), limits),
              std::move(settings)),
      unix_address(AwaitLine("listening on ")),
      tcp_address(AwaitLine("listening on ")) {}

}  // namespace moeroute::test
