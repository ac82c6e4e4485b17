// The list of operators, and the options of a call. Every layer is driven by this list.
#pragma once

#include <absl/status/statusor.h>

#include <functional>
#include <string_view>
#include <variant>

#include "kernels/align/align.h"
#include "kernels/balanced/balanced.h"
#include "kernels/dispatch/dispatch.h"
#include "kernels/gate/gate.h"
#include "kernels/placement/placement.h"
#include "kernels/rebalance/rebalance.h"
#include "kernels/route/route.h"
#include "kernels/rows/rows.h"
#include "kernels/topk/topk.h"

// Each is a struct, and an RPC with messages <name>Request and <name>Response.
#define MOEROUTE_OPERATORS(X) \
  X(GroupedTopk)              \
  X(TopkSigmoid)              \
  X(TopkSoftmax)              \
  X(TopkSqrtSoftplus)         \
  X(TopkHash)                 \
  X(Balanced)                 \
  X(MapExperts)               \
  X(AppendSharedExperts)      \
  X(DispatchLayout)           \
  X(DispatchPlan)             \
  X(AlignBlockSize)           \
  X(Route)                    \
  X(Gate)                     \
  X(Rebalance)                \
  X(Quantize)                 \
  X(Permute)                  \
  X(Combine)

namespace moeroute {

struct CallOptions {
  // Inputs on a GPU are read, and outputs written, in the order of this stream.
  Stream stream = nullptr;
  // The call's device, if none of its tensors is on a GPU.
  Device device;
  // Makes each output that the call does not bring. `shape` has no data, and is on the call's
  // device. By default memory is allocated there.
  std::function<absl::StatusOr<Tensor>(std::string_view name, const Tensor& shape)> allocate;
};

namespace kernels {

template <class Unused, class... Ops>
using VariantOfRest = std::variant<Ops...>;
#define MOEROUTE_AFTER_COMMA(Op) , Op
using Operator = VariantOfRest<void MOEROUTE_OPERATORS(MOEROUTE_AFTER_COMMA)>;
#undef MOEROUTE_AFTER_COMMA

}  // namespace kernels
}  // namespace moeroute
