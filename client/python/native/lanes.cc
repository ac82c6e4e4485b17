#include "client/python/native/lanes.h"

#include <absl/strings/strip.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "client/lane.h"
#include "client/python/native/held.h"

namespace moeroute::python {
namespace {

using HeldLane = Held<Lane>;
using HeldSource = Held<LaneSource>;

// Runs call(object) without the GIL.
template <class T, class Call>
auto On(const Held<T>& self, Call call) {
  if (self.closed) Raise(absl::FailedPreconditionError("the lane has been closed"));
  return WithoutGil([&] { return call(*self.value); });
}

template <class T>
void Close(Held<T>& self) {
  self.closed = true;
  WithoutGil([&] { self.value->Close(); });
}

LaneOptions ToOptions(const nb::dict& given, int gpu) {
  static constexpr auto kOnTimeout = std::to_array<std::string_view>({"local", "invalid"});
  static constexpr auto kOnMissing = std::to_array<std::string_view>({"raise", "skip"});
  const auto whole = [&](const char* name) { return ToInt(name, given[name]); };
  const auto time = [&](const char* name) {
    return absl::Milliseconds(ToNumber(name, given[name]));
  };
  const bool carries_tokens = !given["hidden_size"].is_none();
  if (carries_tokens && whole("hidden_size") == 0)
    Raise(Invalid("hidden_size must be at least 1, or None, got 0"));
  return {whole("max_tokens"),
          Device{gpu},
          time("timeout_ms"),
          OnTimeout{ToEnumerator("on_timeout", kOnTimeout, given["on_timeout"])},
          whole("sources"),
          nb::cast<bool>(given["pinned"]),
          carries_tokens ? whole("hidden_size") : 0,
          ToDType("hidden_dtype", given["hidden_dtype"]),
          time("reply_timeout_ms"),
          time("source_timeout_ms"),
          OnMissing{ToEnumerator("on_missing", kOnMissing, given["on_missing"])}};
}

// `step` is None, an int, or an array that a graph's replay reads anew.
StepName ToName(nb::handle step, int64_t layer) {
  StepName name = {.layer = layer};
  if (nb::isinstance<nb::int_>(step)) {
    name.step = nb::cast<int64_t>(step);
  } else if (!step.is_none()) {
    name.step = OrRaise(PyArrays::View("step", step, Use::kReadInPlace));
  }
  return name;
}

// Making arrays is slow, so Python keeps them. view(key, make) gives those that it has for this
// key, or else calls make() for a dict of them.
nb::object ViewOf(const Route::Outputs& outputs, nb::handle view) {
  kernels::Operator op = Route{.out = outputs};
  kernels::FieldList fields = kernels::FieldsOf(op);
  fields.Output("hidden_states", std::get<Route>(op).out.hidden_states);
  std::string key;
  for (const kernels::Field& field : fields) {
    if (field.role != kernels::Role::kOutput) continue;
    const Tensor& tensor = field.tensor();
    const std::array<int64_t, 4> where = {reinterpret_cast<int64_t>(tensor.data), tensor.rows(),
                                          tensor.columns(), static_cast<int64_t>(tensor.dtype)};
    key.append(reinterpret_cast<const char*>(where.data()), sizeof(where));
  }
  const auto make = [&fields] {
    nb::dict arrays;
    for (const kernels::Field& field : fields.GivenTensors())
      arrays[nb::cast(absl::StripPrefix(field.name, "out."))] = PyArrays::Lend(field.tensor());
    return arrays;
  };
  return CallPython(view, nb::bytes(key.data(), key.size()), nb::cpp_function(make));
}

void BindLane(nb::module_& module) {
  nb::class_<HeldLane>(module, "Lane")
      .def("logits",
           [](const HeldLane& self, const HeldPlan& plan, int64_t rows) {
             return PyArrays::Lend(OrRaise(
                 On(self, [&](const Lane& lane) { return lane.Logits(*plan.value, rows); })));
           })
      .def(
          "submit",
          [](const HeldLane& self, const HeldPlan& plan, const nb::dict& values, uintptr_t stream) {
            PyCall call(values);
            Raise(On(self, [&](const Lane& lane) {
              return lane.Submit(*plan.value, call.route(), ToStream(stream));
            }));
          })
      .def(
          "expect",
          [](const HeldLane& self, const HeldPlan* plan, const std::vector<int64_t>& rows,
             nb::handle step, int64_t layer, uintptr_t stream, std::optional<int64_t> block_size) {
            const StepName name = ToName(step, layer);
            Raise(On(self, [&](const Lane& lane) {
              return lane.Expect(plan != nullptr ? plan->value : std::nullopt, rows, name,
                                 ToStream(stream), block_size);
            }));
          },
          nb::arg().none(), nb::arg(), nb::arg().none(), nb::arg(), nb::arg(), nb::arg().none())
      .def("wait",
           [](const HeldLane& self, uintptr_t stream, nb::handle view) {
             const auto wait = [&](const Lane& lane) { return lane.Wait(ToStream(stream)); };
             return ViewOf(OrRaise(On(self, wait)), view);
           })
      .def("route",
           [](const HeldLane& self, const HeldPlan& plan, const nb::dict& values, uintptr_t stream,
              nb::handle view) {
             PyCall call(values);
             const auto run = [&](const Lane& lane) {
               return lane.Run(*plan.value, call.route(), ToStream(stream));
             };
             return ViewOf(OrRaise(On(self, run)), view);
           })
      .def("reply",
           [](const HeldLane& self, nb::handle array, uintptr_t stream, bool latest) {
             const Tensor output = OrRaise(PyArrays::View("output", array, Use::kReadRows));
             Raise(On(self, [&](const Lane& lane) {
               return lane.Reply(output, ToStream(stream), latest);
             }));
           })
      .def("count",
           [](const HeldLane& self, const HeldPlan& plan, nb::handle array, uintptr_t stream) {
             const Tensor ids = OrRaise(PyArrays::View("ids", array, Use::kReadInPlace));
             Raise(On(self, [&](const Lane& lane) {
               return lane.Count(*plan.value, ids, ToStream(stream));
             }));
           })
      .def("ticket",
           [](const HeldLane& self, int64_t source) {
             return OrRaise(On(self, [&](const Lane& lane) { return lane.Ticket(source); }));
           })
      .def(
          "give_up",
          [](const HeldLane& self, std::optional<int64_t> source) {
            Raise(self.value->GiveUp(source));
          },
          nb::arg().none())
      .def("check",
           [](const HeldLane& self, uintptr_t stream) {
             Raise(On(self, [&](const Lane& lane) { return lane.Check(ToStream(stream)); }));
           })
      .def("stats",
           [](const HeldLane& self) {
             const LaneStats stats = On(self, [](const Lane& lane) { return lane.stats(); });
             return nb::make_tuple(stats.served, stats.resident, stats.fallbacks, stats.refused,
                                   stats.server_device, stats.why_cpu, stats.missing_sources,
                                   stats.missed_steps, stats.in_line, stats.why_slow);
           })
      .def("close", Close<Lane>);
  module.def("open_lane", [](const HeldRouter& router, const std::vector<const HeldPlan*>& held,
                             int gpu, const nb::dict& given) {
    std::vector<Plan<Route>> plans;
    plans.reserve(held.size());
    for (const HeldPlan* plan : held) plans.push_back(*plan->value);
    const LaneOptions options = ToOptions(given, gpu);
    return HeldLane(OrRaise(WithoutGil([&] { return Lane::Open(*router.value, plans, options); })));
  });
}

void BindSource(nb::module_& module) {
  nb::class_<HeldSource>(module, "Source")
      .def(
          "submit",
          [](const HeldSource& self, const nb::dict& values, nb::handle step, int64_t layer) {
            PyCall call(values);
            const StepName name = ToName(step, layer);
            const CallOptions options = call.OptionsToRun();
            Raise(On(self, [&](const LaneSource& source) {
              return source.Submit(call.route(), {}, name, options.stream);
            }));
            return options.device.cuda_ordinal;
          },
          nb::arg(), nb::arg().none(), nb::arg())
      .def(
          "receive",
          [](const HeldSource& self, nb::handle array, uintptr_t stream, bool latest) {
            const Tensor output =
                array.is_none() ? Tensor() : OrRaise(PyArrays::View("out", array, Use::kWrite));
            Raise(On(self, [&](const LaneSource& source) {
              return source.Receive(output, ToStream(stream), latest);
            }));
          },
          nb::arg().none(), nb::arg(), nb::arg())
      .def("check",
           [](const HeldSource& self, uintptr_t stream) {
             Raise(On(self,
                      [&](const LaneSource& source) { return source.Check(ToStream(stream)); }));
           })
      .def("give_up", [](const HeldSource& self) { self.value->GiveUp(); })
      .def("rejoin",
           [](const HeldSource& self, const HeldRouter& router, const std::string& ticket,
              uintptr_t stream) {
             Raise(On(self, [&](const LaneSource& source) {
               return source.Rejoin(*router.value, ticket, ToStream(stream));
             }));
           })
      .def("stats",
           [](const HeldSource& self) {
             const SourceStats stats =
                 On(self, [](const LaneSource& source) { return source.stats(); });
             return nb::make_tuple(stats.late, stats.overflowed, stats.unanswered, stats.owner_gone,
                                   stats.why_slow);
           })
      .def("close", Close<LaneSource>);
  module.def("join", [](const HeldRouter& router, const std::string& ticket) {
    return HeldSource(OrRaise(WithoutGil([&] { return LaneSource::Join(*router.value, ticket); })));
  });
}

}  // namespace

void BindLanes(nb::module_& module) {
  BindLane(module);
  BindSource(module);
}

}  // namespace moeroute::python
