#pragma once

namespace moeroute::kernels {
class Checker;
class FieldList;
class Pipeline;
}  // namespace moeroute::kernels

// Declares what the engine needs of an operator. None of it is public.
//   ListFields  names each member.
//   Validate    states the rules of inputs and parameters, and the shape of each output.
//   Lower       adds the stages that compute a valid call whose tensors are all in place.
// NOLINTBEGIN(bugprone-macro-parentheses): `Op` is a type.
#define MOEROUTE_DECLARE_OPERATOR(Op)                           \
  namespace kernels {                                           \
  void ListFields(Op& op, FieldList& fields);                   \
  void Validate(const Op& op, Checker& check);                  \
  void Lower(const Op& op, Pipeline& pipeline);                 \
  constexpr const char* OperatorName(const Op&) { return #Op; } \
  }
// NOLINTEND(bugprone-macro-parentheses)
