// What the bindings of routers and of lanes share.
#pragma once

#include <optional>
#include <utility>

#include "client/python/native/convert.h"
#include "client/python/native/gil.h"
#include "client/router.h"

namespace moeroute::python {

// Owns a C++ object on behalf of a Python one.
template <class T>
struct Held {
  explicit Held(T object) : value(std::move(object)) {}
  Held(Held&& other) noexcept : value(std::exchange(other.value, std::nullopt)) {}
  ~Held() { Drop(); }

  void Drop() {
    if (!value) return;
    std::optional<T> last = std::exchange(value, std::nullopt);
    const nb::gil_scoped_release released;
    last.reset();
  }

  std::optional<T> value;
  bool closed = false;  // Of a lane or a source, whose stats() cannot say so.
};

using HeldPlan = Held<Plan<Route>>;
using HeldRouter = Held<Router>;

}  // namespace moeroute::python
