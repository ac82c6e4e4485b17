#include "server/command.h"

#include <absl/flags/flag.h>
#include <absl/flags/parse.h>
#include <absl/flags/usage.h>
#include <absl/flags/usage_config.h>
#include <absl/strings/escaping.h>
#include <absl/strings/numbers.h>
#include <malloc.h>
#include <sys/resource.h>

#include <algorithm>
#include <csignal>
#include <future>
#include <thread>

#include "kernels/cuda/runtime.h"
#include "lane/server/logger.h"
#include "server/admission/machine.h"
#include "server/logging.h"
#include "server/server.h"
#include "server/version.h"

ABSL_FLAG(std::vector<std::string>, listen, {},
          "Addresses, each unix:PATH or HOST:PORT. Default: server.sock in "
          "$XDG_RUNTIME_DIR/moeroute, else in /tmp/moeroute-UID");
ABSL_FLAG(std::vector<std::string>, devices, {},
          "Devices, each cuda:N, a GPU's UUID, cpu or cpu:N. Default: every GPU, else the CPU");
ABSL_FLAG(bool, resident, false,
          "Serve lanes from a kernel that stays on each GPU while they have traffic. Needs MPS");
ABSL_FLAG(std::vector<std::string>, allow_uids, {},
          "Who may use a Unix socket, beside root and this user");
ABSL_FLAG(std::string, tls_certificate, "", "The server's PEM certificate, for TCP");
ABSL_FLAG(std::string, tls_key, "", "Its PEM key");
ABSL_FLAG(std::string, tls_ca, "", "The PEM certificate that must have signed each client's");
ABSL_FLAG(bool, insecure, false, "Allow TCP off loopback without TLS");
ABSL_FLAG(std::string, metrics, "",
          "Serve Prometheus metrics on HOST:PORT, or on PORT of loopback");
ABSL_FLAG(bool, expert_metrics, false, "Add a series for each expert of each layer");
ABSL_FLAG(std::string, health, "",
          "Serve gRPC's health service alone, without TLS, on HOST:PORT or PORT");
ABSL_FLAG(absl::Duration, max_connection_age, absl::InfiniteDuration(),
          "Ask clients to connect anew after so long, such as 30s, so that they find new replicas");
ABSL_FLAG(std::string, log_format, "text", "text or json");
ABSL_FLAG(std::string, log_level, "info", "debug, info, warning or error");

namespace moeroute::server {
namespace {

// From a signal to the exit, even if a device hangs.
constexpr std::chrono::seconds kLongestStop(14);

absl::StatusOr<ServerOptions> OptionsFromFlags(const std::vector<char*>& arguments) {
  RETURN_IF_ERROR(SetUpLogging(absl::GetFlag(FLAGS_log_format), absl::GetFlag(FLAGS_log_level)));
  if (arguments.size() > 1)
    return Invalid("every argument must be a flag, got \"%s\"", absl::CHexEscape(arguments[1]));
  ServerOptions options = {.listen = absl::GetFlag(FLAGS_listen),
                           .devices = absl::GetFlag(FLAGS_devices),
                           .resident = absl::GetFlag(FLAGS_resident),
                           .tls = {absl::GetFlag(FLAGS_tls_certificate),
                                   absl::GetFlag(FLAGS_tls_key), absl::GetFlag(FLAGS_tls_ca)},
                           .insecure = absl::GetFlag(FLAGS_insecure),
                           .metrics = absl::GetFlag(FLAGS_metrics),
                           .expert_metrics = absl::GetFlag(FLAGS_expert_metrics),
                           .health = absl::GetFlag(FLAGS_health),
                           .max_connection_age = absl::GetFlag(FLAGS_max_connection_age)};
  for (const std::string& uid : absl::GetFlag(FLAGS_allow_uids)) {
    if (!absl::SimpleAtoi(uid, &options.allow_uids.emplace_back()))
      return Invalid("allow_uids must each be a number, got \"%s\"", absl::CHexEscape(uid));
  }
  if (options.resident && !kernels::UnderMps()) {
    return Invalid(
        "resident needs MPS or an embedded server, got neither: the kernel would take turns with "
        "its clients, for milliseconds a step");
  }
  return options;
}

void FitTheLimits() {
  // Each client takes two descriptors.
  rlimit limit = {};
  getrlimit(RLIMIT_NOFILE, &limit);
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
  // Each call in flight has a thread, whose whole stack counts towards `ulimit -v` and `-d`.
  pthread_attr_t threads;
  pthread_attr_init(&threads);
  pthread_attr_setstacksize(&threads, kStackBytes);
  pthread_setattr_default_np(&threads);
  pthread_attr_destroy(&threads);
  // And glibc would reserve 64 MiB of addresses for each of many.
  getrlimit(RLIMIT_AS, &limit);
  if (limit.rlim_cur != RLIM_INFINITY) mallopt(M_ARENA_MAX, 1);
}

absl::Status Serve(const std::vector<char*>& arguments) {
  // Blocked before any thread starts, so that all of them inherit it.
  sigset_t signals;
  sigemptyset(&signals);
  for (const int signal : {SIGINT, SIGTERM, SIGUSR2}) sigaddset(&signals, signal);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  std::signal(SIGPIPE, SIG_IGN);  // The log's reader may go first.
  FitTheLimits();

  ASSIGN_OR_RETURN(ServerOptions options, OptionsFromFlags(arguments));
  options.on_failure = [](const absl::Status&) { kill(getpid(), SIGUSR2); };
  ASSIGN_OR_RETURN(const std::unique_ptr<Server> server, Server::Start(options));
  for (const std::string& address : server->addresses()) Logger().info("listening on {}", address);
  if (!options.metrics.empty()) Logger().info("metrics on {}", server->metrics_address());
  if (!options.health.empty()) Logger().info("health on {}", server->health_address());
  // Started now, since later there may be no thread to be had.
  std::promise<void> stopping;
  std::thread([stop = stopping.get_future()] {
    stop.wait();
    std::this_thread::sleep_for(kLongestStop);
    Logger().error("stopping with calls still running");
    _exit(1);
  }).detach();
  const timespec between_trims = {.tv_sec = 5};
  int received = 0;
  // glibc would keep what departed clients had.
  while ((received = sigtimedwait(&signals, nullptr, &between_trims)) < 0) malloc_trim(0);
  stopping.set_value();
  if (received == SIGUSR2) return absl::InternalError("stopped, since a device has failed");
  Logger().info("stopping on signal {}", received);
  return absl::OkStatus();
}

}  // namespace

int RunCommand(int argc, char** argv) {
  absl::SetProgramUsageMessage("serves MoE routing until SIGINT or SIGTERM");
  absl::SetFlagsUsageConfig(
      {.contains_help_flags = [](std::string_view file) { return file == __FILE__; },
       .version_string = [] { return absl::StrCat("moeroute ", kVersion, "\n"); }});
  // --log-format means --log_format.
  for (char* argument : std::span(argv, argc)) {
    const std::string_view name(argument, std::strcspn(argument, "="));
    if (name.starts_with("--")) std::replace(argument + 2, argument + name.size(), '-', '_');
  }
  const absl::Status status = Serve(absl::ParseCommandLine(argc, argv));
  if (!status.ok()) Logger().error("{}", status.message());
  return status.ok() ? 0 : 1;
}

}  // namespace moeroute::server
