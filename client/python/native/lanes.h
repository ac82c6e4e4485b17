#pragma once

#include <nanobind/nanobind.h>

namespace moeroute::python {

// Lane, Source, open_lane and join. Plan and Router are bound first.
void BindLanes(nanobind::module_& module);

}  // namespace moeroute::python
