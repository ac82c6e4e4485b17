#include <absl/flags/flag.h>
#include <absl/flags/parse.h>
#include <absl/flags/usage.h>
#include <absl/flags/usage_config.h>
#include <spdlog/cfg/env.h>
#include <spdlog/spdlog.h>

#include <csignal>

#include "kernels/cuda/runtime.h"
#include "server/server.h"

ABSL_FLAG(std::vector<std::string>, listen, {},
          "Addresses, each unix:PATH or HOST:PORT. Default: server.sock in "
          "$XDG_RUNTIME_DIR/moeroute, else in /tmp/moeroute-UID");
ABSL_FLAG(std::vector<std::string>, devices, {},
          "Devices, each cuda:N, a GPU's UUID, cpu or cpu:N. Default: every GPU, else the CPU");
ABSL_FLAG(bool, resident, false,
          "Serve lanes from a kernel that stays on each GPU while they have traffic. Needs MPS");

int main(int argc, char** argv) {
  absl::SetProgramUsageMessage("serves MoE routing until SIGINT or SIGTERM");
  absl::SetFlagsUsageConfig(
      {.contains_help_flags = [](std::string_view file) { return file == __FILE__; }});
  const std::vector<char*> arguments = absl::ParseCommandLine(argc, argv);
  spdlog::cfg::load_env_levels();
  if (arguments.size() > 1) {
    spdlog::error("every argument must be a flag, got {:?}", std::string_view(arguments[1]));
    return 2;
  }

  // Blocked before any thread starts, so that all of them inherit it.
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGINT);
  sigaddset(&signals, SIGTERM);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);

  const moeroute::ServerOptions options = {.listen = absl::GetFlag(FLAGS_listen),
                                           .devices = absl::GetFlag(FLAGS_devices),
                                           .resident = absl::GetFlag(FLAGS_resident)};
  if (options.resident && moeroute::kernels::ContextName(moeroute::Device::Cuda(0)) != "mps") {
    spdlog::error(
        "resident needs MPS or an embedded server, got neither: the kernel would take turns with "
        "its clients, for milliseconds a step");
    return 1;
  }
  const auto server = moeroute::Server::Start(options);
  if (!server.ok()) {
    spdlog::error("{}", server.status().message());
    return 1;
  }
  for (const std::string& address : (*server)->addresses())
    spdlog::info("listening on {}", address);
  spdlog::default_logger()->flush();
  int received = 0;
  sigwait(&signals, &received);
  spdlog::info("stopping on signal {}", received);
  return 0;
}
