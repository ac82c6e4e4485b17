// Letting go of Python's global interpreter lock (GIL), and getting it back.
//
// Once the interpreter is exiting, it ends any other thread that asks for the GIL by unwinding its
// stack. That aborts a process with C++ on the stack, so such a thread sleeps until the exit.
#pragma once

#include <absl/functional/function_ref.h>
#include <cxxabi.h>
#include <nanobind/nanobind.h>

#include <optional>
#include <type_traits>
#include <utility>

namespace moeroute::python {

[[noreturn]] void SleepUntilExit();
// Does that where the unwinding meets a function that must not throw.
void SurviveUnwindingAtExit();

// Calls a function that is written in Python, which may let go of the GIL.
template <class... Args>
nanobind::object CallPython(nanobind::handle function, Args&&... args) {
  try {
    return function(std::forward<Args>(args)...);
  } catch (const abi::__forced_unwind&) {
    SleepUntilExit();
  }
}

// Signal handlers run while `body` waits for a server, or computes for long. What one raises ends
// that, and is thrown.
void RunWithoutGil(absl::FunctionRef<void()> body);

template <class Body>
auto WithoutGil(Body body) {
  using Result = decltype(body());
  if constexpr (std::is_void_v<Result>) {
    RunWithoutGil(body);
  } else {
    std::optional<Result> result;
    RunWithoutGil([&] { result.emplace(body()); });
    return *std::move(result);
  }
}

}  // namespace moeroute::python
