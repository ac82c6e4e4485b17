#pragma once

#include <string_view>

#include "kernels/checker.h"
#include "kernels/engine/operator.h"
#include "kernels/fields.h"

namespace moeroute::kernels {

// Points into `op`.
FieldList FieldsOf(Operator& op);
std::string_view NameOfOperator(const Operator& op);
// With every member at its default.
absl::StatusOr<Operator> OperatorNamed(std::string_view name);

// The rules that every tensor follows, apart from its address. If they hold, its sizes in bytes do
// not overflow.
absl::Status CheckShape(const Field& field);
// The same, and those of its address.
absl::Status CheckTensor(const Field& field);

// Checks the whole call, and returns the outputs that it produces.
absl::StatusOr<OutputShapes> CheckCall(const Operator& op, const FieldList& tensors,
                                       Checker::Tables tables);

// The GPU that holds any of `tensors`, else `otherwise`.
Device DeviceOf(const FieldList& tensors, Device otherwise);

// Checks the call, gives it the outputs that it lacks, and returns its device.
absl::StatusOr<Device> PrepareCall(Operator& op, const CallOptions& options,
                                   Checker::Tables tables = Checker::Tables::kCheckSmall);

}  // namespace moeroute::kernels
