// The rules of a selection, and its lowering. Every top-k operator, and `route`, is a Selection.
#pragma once

#include <string_view>

#include "kernels/checker.h"
#include "kernels/config/router_config.h"
#include "kernels/fields.h"
#include "kernels/select/stage.h"

namespace moeroute::kernels {

struct Selection {
  const Tensor& logits;
  const Tensor& bias;
  RouterConfig config;
  bool grouped = false;
  Precision precision = Precision::kFp32;
};

// Whether a route with this config follows grouped_topk's rules.
inline bool IsGrouped(const RouterConfig& config) {
  return config.num_expert_group > 1 && config.rule != Rule::kEachGroup;
}

// The name of each field is `prefix` and then the member's.
bool CheckRouterConfig(const RouterConfig& config, bool grouped, std::string_view prefix,
                       Checker& check);
// For a valid config. Does not check the logits by themselves.
bool CheckBias(const Selection& selection, DTypes dtypes, Checker& check);
bool CheckHashTable(const Selection& selection, const Tensor& input_ids, const Tensor& tid2eid,
                    Checker& check);
// Declares out.weights and out.ids.
void DeclareRoutes(int64_t tokens, int64_t columns, DType ids_dtype, Checker& check);

void LowerSelection(const Selection& selection, SelectArgs& args);
void LowerHashTable(const Tensor& input_ids, const Tensor& tid2eid, SelectArgs& args);

}  // namespace moeroute::kernels
