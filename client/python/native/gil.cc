#include "client/python/native/gil.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <cstdlib>
#include <exception>

#include "kernels/interruption.h"

namespace moeroute::python {

void SleepUntilExit() {
  while (true) pause();
}

void SurviveUnwindingAtExit() {
  static const std::terminate_handler kEarlier = std::set_terminate([] {
    if (Py_IsInitialized() == 0 && syscall(SYS_gettid) != getpid()) SleepUntilExit();
    kEarlier();
    std::abort();
  });
}

void RunWithoutGil(absl::FunctionRef<void()> body) {
  std::optional<nanobind::python_error> raised;
  const auto handle_signals = [&] {
    const nanobind::gil_scoped_acquire held;
    if (!raised && PyErr_CheckSignals() != 0) raised.emplace();
    return raised.has_value();
  };
  {
    const kernels::Interruption on_signal(handle_signals);
    const nanobind::gil_scoped_release released;
    body();
  }
  if (raised) throw *std::move(raised);
}

}  // namespace moeroute::python
