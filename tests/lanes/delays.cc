#include "tests/lanes/delays.h"

#include <absl/time/clock.h>

#include <csignal>
#include <iostream>

#include "server/parts.h"
#include "tests/support/calls.h"
#include "tests/support/graph.h"

namespace moeroute::test {
namespace {

constexpr absl::Duration kDelay = absl::Milliseconds(4);

}  // namespace

DelayedServer::DelayedServer(const ServerOptions& options)
    : server_(OrDie(Server::Start(options))), delayer_([this](const std::stop_token& stop) {
        const server::Executor& executor = server::Parts::Of(*server_).executors.all()[0];
        const kernels::DeviceScope scope(executor.device);
        for (; !stop.stop_requested(); absl::SleepFor(2 * kDelay)) {
          CheckCuda(cudaLaunchHostFunc(
              executor.stream.get(), [](void*) { absl::SleepFor(kDelay); }, nullptr));
        }
      }) {}

void BeDelayedServer(const ServerOptions& options) {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGTERM);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  const DelayedServer server(options);
  std::cout << "ready\n" << std::flush;
  int received = 0;
  sigwait(&signals, &received);
}

}  // namespace moeroute::test
