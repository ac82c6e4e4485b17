// A step's inputs. They are read off Route's field list, so a new one needs no edit to a lane.
#pragma once

#include <absl/status/statusor.h>

#include "kernels/engine/plan.h"
#include "kernels/fields.h"
#include "kernels/route/route.h"
#include "lane/options.h"
#include "lane/protocol/ring.h"
#include "lane/protocol/threads.h"

namespace moeroute::lane {

// Whether the field is an input with a row for each token. Its place among those is its number.
bool IsRowInput(const kernels::Field& field);

// The number of hidden_states, which an exchange carries whether or not a plan takes them.
int HiddenStatesNumber();
// That of replay_ids, which in a merged lane only some sources may give.
int ReplayIdsNumber();

// What a lane keeps for a plan with these fields: the inputs that it has, and the optional ones.
// Vectors of ids are kept as int64.
InputShapes ShapesOf(const kernels::FieldList& prototype);

// Without data.
Tensor TensorOf(const ArrayShape& shape, int64_t rows);

// The arrays that a call was given, checked.
struct GivenInputs {
  int32_t rows = 0;
  uint32_t bits = 0;
  std::array<Rows, kMaxInputs> arrays = {};
  const int32_t* live_rows = nullptr;
};

// Checks calls against a lane's shapes.
struct InputChecker {
  // Their row count is that of the first array, unless `rows` gives it.
  absl::StatusOr<GivenInputs> Check(const kernels::FieldList& call, const InputShapes& shapes,
                                    std::optional<int64_t> rows = std::nullopt) const;
  absl::StatusOr<Rows> Check(const kernels::Field& field, const ArrayShape& shape,
                             int64_t rows) const;
  // Hidden states, whose rows may have gaps.
  absl::StatusOr<Rows> CheckTokens(std::string_view name, Tensor tensor, const ArrayShape& shape,
                                   int64_t rows) const;
  absl::Status CheckRows(std::string_view name, int64_t rows) const;

  Device device;
  int64_t max_rows = 0;
  bool carries_tokens = false;  // Then hidden_states need be no plan's input.
};

// Refuses a parameter that is neither at its default nor the plan's, since it would have no effect.
// A source has no plan.
absl::Status CheckParameters(const kernels::FieldList& call, kernels::Plan* plan);

// Checks a name that is given on `device`. `layer` is for one that has none.
absl::StatusOr<NameRef> CheckName(const StepName& name, int32_t layer, Device device);

// Points into `call`.
kernels::FieldList FieldsOf(const Route& call);

}  // namespace moeroute::lane
