#include "lane/protocol/inputs.h"

#include <algorithm>

#include "kernels/engine/call.h"
#include "kernels/size_limits.h"
#include "kernels/status.h"

namespace moeroute::lane {
namespace {

using kernels::Field;
using kernels::Role;

// A lane sends this count in its request.
constexpr std::string_view kLiveRows = "live_rows";

bool IsIdType(DType dtype) {
  return std::ranges::find(kernels::kIdTypes, dtype) != std::ranges::end(kernels::kIdTypes);
}

int NumberOf(std::string_view input) {
  const Route call;
  const kernels::FieldList fields = FieldsOf(call);
  return static_cast<int>(std::count_if(fields.begin(), fields.Find(input), IsRowInput));
}

absl::Status NotTaken(const Field& field) {
  return Invalid("%s must not be given to a lane with this plan, got %s", field.name,
                 field.ToString());
}

}  // namespace

kernels::FieldList FieldsOf(const Route& call) {
  kernels::FieldList fields;
  kernels::ListFields(const_cast<Route&>(call), fields);
  return fields;
}

bool IsRowInput(const Field& field) {
  return (field.role == Role::kInput || field.role == Role::kActivations) &&
         field.name != kLiveRows;
}

int HiddenStatesNumber() {
  static const int kNumber = NumberOf("hidden_states");
  return kNumber;
}

int ReplayIdsNumber() {
  static const int kNumber = NumberOf("replay_ids");
  return kNumber;
}

absl::Status CheckParameters(const kernels::FieldList& call, kernels::Plan* plan) {
  static const auto& kDefaults = *new kernels::FieldList(FieldsOf(*new Route));
  for (size_t i = 0; i < call.size(); ++i) {
    const Field& field = call[i];
    if (field.role != Role::kParameter || field.SameAs(kDefaults[i])) continue;
    if (plan == nullptr)
      return Invalid("%s must be given to the lane's plan and not to a source, got %s", field.name,
                     field.ToString());
    kernels::Operator prototype = plan->Prototype();
    if (const Field planned = kernels::FieldsOf(prototype)[i]; !field.SameAs(planned))
      return Invalid("%s must be the plan's (%s), got %s", field.name, planned.ToString(),
                     field.ToString());
  }
  return absl::OkStatus();
}

absl::StatusOr<NameRef> CheckName(const StepName& name, int32_t layer, Device device) {
  kernels::Checker check(kernels::Checker::Tables::kTrust);
  check.That(!std::holds_alternative<std::monostate>(name.step),
             "step must be given, so that no worker can get another step's rows, got none");
  if (name.layer != kNoLayer) check.Range("layer", name.layer, 0, kMaxLayers - 1);
  NameRef checked = {{.layer = name.layer == kNoLayer ? layer : static_cast<int32_t>(name.layer)}};
  check.That(checked.name.layer != kNoLayer,
             "layer must be given with step, unless one plan tells it, got none");
  RETURN_IF_ERROR(check.status());
  if (const auto* number = std::get_if<int64_t>(&name.step)) {
    checked.name.step = *number;
    return checked;
  }
  Tensor array = std::get<Tensor>(name.step);
  if (array.dtype != DType::kInt64 || array.size() != 1 || array.device != device) {
    return Invalid("step must be an int, or int64 [1] on %s, got %s on %s", device.ToString(),
                   array.ToString(), array.device.ToString());
  }
  RETURN_IF_ERROR(kernels::CheckTensor({"step", Role::kInput, &array}));
  checked.step = array.as<int64_t>();
  return checked;
}

InputShapes ShapesOf(const kernels::FieldList& prototype) {
  InputShapes shapes;
  size_t number = 0;
  for (const Field& field : prototype) {
    if (!IsRowInput(field)) continue;
    const Tensor& tensor = field.tensor();
    ArrayShape& shape = shapes.at(number++);
    if (field.optional_dtype != DType::kNone) {
      shape = {field.optional_dtype, field.optional_columns > 0 ? 2 : 1,
               std::max(field.optional_columns, 1), false};
    } else if (tensor.given()) {
      shape = {tensor.rank == 1 && IsIdType(tensor.dtype) ? DType::kInt64 : tensor.dtype,
               tensor.rank, static_cast<int32_t>(tensor.columns()), true};
    }
  }
  return shapes;
}

Tensor TensorOf(const ArrayShape& shape, int64_t rows) {
  return shape.rank == 2 ? Tensor::Matrix(shape.dtype, rows, shape.columns)
                         : Tensor::Vector(shape.dtype, rows);
}

absl::Status InputChecker::CheckRows(std::string_view name, int64_t rows) const {
  if (rows >= 0 && rows <= max_rows) return absl::OkStatus();
  return Invalid("%s must have at most max_tokens (%d) rows, got %d", name, max_rows, rows);
}

absl::StatusOr<Rows> InputChecker::Check(const Field& field, const ArrayShape& shape,
                                         int64_t rows) const {
  const Tensor& tensor = field.tensor();
  const bool ids = shape.dtype == DType::kInt64 && field.role == Role::kInput;
  if (ids && tensor.given() && !IsIdType(tensor.dtype)) {
    kernels::Checker check(kernels::Checker::Tables::kTrust);
    check.OneOf(absl::StrCat(field.name, ".dtype"), tensor.dtype, kernels::kIdTypes);
    return check.status();
  }
  const bool converts = ids || (field.is_row_mask() && tensor.dtype == DType::kBool);
  if ((tensor.dtype != shape.dtype && !converts) || tensor.rank != shape.rank ||
      tensor.rows() != rows || tensor.columns() != shape.columns) {
    return Invalid("%s must be %s for this plan and row count, got %s", field.name,
                   TensorOf(shape, rows).ToString(), tensor.given() ? tensor.ToString() : "none");
  }
  if (tensor.device != device) {
    return Invalid("%s must be on the lane's device (%s), got %s", field.name, device.ToString(),
                   tensor.device.ToString());
  }
  RETURN_IF_ERROR(kernels::CheckTensor(field));
  return Rows{tensor.as<char>(),
              tensor.dense() ? shape.row_bytes() : tensor.stride() * SizeOf(tensor.dtype),
              ids ? tensor.dtype : DType::kNone};
}

absl::StatusOr<Rows> InputChecker::CheckTokens(std::string_view name, Tensor tensor,
                                               const ArrayShape& shape, int64_t rows) const {
  return Check({name, Role::kActivations, &tensor}, shape, rows);
}

absl::StatusOr<GivenInputs> InputChecker::Check(const kernels::FieldList& call,
                                                const InputShapes& shapes,
                                                std::optional<int64_t> rows) const {
  GivenInputs given;
  size_t count = 0;
  for (const Field& field : call) {
    if (field.role == Role::kParameter) continue;
    const Tensor& tensor = field.tensor();
    if (!IsRowInput(field)) {
      if (!tensor.given()) continue;
      if (field.name != kLiveRows) return NotTaken(field);
      RETURN_IF_ERROR(Check(field, {DType::kInt32, 1, 1}, 1).status());
      given.live_rows = tensor.as<int32_t>();
      continue;
    }
    const size_t number = count++;
    const ArrayShape& shape = shapes.at(number);
    if (!tensor.given() && !shape.required) continue;
    if (shape.dtype == DType::kNone) {
      if (carries_tokens && std::cmp_equal(number, HiddenStatesNumber())) continue;
      return NotTaken(field);
    }
    if (!rows) RETURN_IF_ERROR(CheckRows(field.name, rows.emplace(tensor.rows())));
    ASSIGN_OR_RETURN(given.arrays[number], Check(field, shape, *rows));
    given.bits |= 1U << number;
  }
  given.rows = static_cast<int32_t>(rows.value_or(0));
  return given;
}

}  // namespace moeroute::lane
