#pragma once

#include <cstdint>
#include <optional>

#include "kernels/config/model_json.h"
#include "kernels/config/router_config.h"

namespace moeroute::kernels {

// The router that the model's own code builds from this file. Valid only if model.status() is OK.
RouterConfig ReadRouter(ModelJson& model, std::optional<int64_t> layer);

}  // namespace moeroute::kernels
