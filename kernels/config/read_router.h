#pragma once

#include <cstdint>
#include <optional>

#include "kernels/config/model_json.h"
#include "kernels/config/router_config.h"

namespace moeroute::kernels {

// The router that the model's own code builds from this file. Valid only if model.status() is OK.
RouterConfig ReadRouter(ModelJson& model, std::optional<int64_t> layer);

// What advice and placements need of a model, beside its router.
struct ModelShape {
  int64_t layers = 0;
  int64_t prediction_layers = 0;  // They follow the others.
  std::vector<int64_t> moe_layers;
  // A routed expert's sizes, or 0 if the file does not say.
  int64_t expert_inputs = 0;
  int64_t expert_width = 0;
  bool gated = true;  // It has three matrices, and not two.
};

ModelShape ReadShape(ModelJson& model);

}  // namespace moeroute::kernels
