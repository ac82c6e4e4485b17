#include "kernels/engine/replica_table.h"

#include <algorithm>
#include <numeric>

#include "kernels/engine/call.h"
#include "kernels/engine/tensor_memory.h"
#include "kernels/pipeline.h"
#include "kernels/size_limits.h"

namespace moeroute::kernels {
namespace {

struct Replicas {
  Tensor& map;
  Tensor& counts;
  int64_t slots;
};

std::optional<Replicas> ReplicasOf(Operator& op) {
  return std::visit(
      [](auto& call) -> std::optional<Replicas> {
        if constexpr (requires { call.logical_to_physical_map; }) {
          return Replicas{call.logical_to_physical_map, call.logical_replica_count,
                          call.num_physical_experts};
        }
        return std::nullopt;
      },
      op);
}

absl::Status AllocateFor(const Replicas& replicas, int64_t experts, int64_t width) {
  ASSIGN_OR_RETURN(replicas.map, Allocate(Tensor::Matrix(DType::kInt32, experts, width), {}));
  ASSIGN_OR_RETURN(replicas.counts, Allocate(Tensor::Vector(DType::kInt32, experts), {}));
  return absl::OkStatus();
}

}  // namespace

absl::Status PlaceInOrder(Operator& op) {
  const auto* const route = std::get_if<Route>(&op);
  if (route == nullptr) return absl::OkStatus();
  const Replicas replicas = *ReplicasOf(op);
  const int64_t experts = route->config.num_experts;
  if (replicas.slots == 0 || replicas.map.given() || replicas.counts.given() || experts < 1)
    return absl::OkStatus();
  if (replicas.slots < experts || replicas.slots > kMaxExperts) {
    return Invalid(
        "num_physical_experts must be between the expert count (%d) and %d without "
        "logical_to_physical_map, got %d",
        experts, kMaxExperts, replicas.slots);
  }
  RETURN_IF_ERROR(AllocateFor(replicas, experts, 1));
  std::iota(replicas.map.as<int32_t>(), replicas.map.as<int32_t>() + experts, 0);
  std::fill_n(replicas.counts.as<int32_t>(), experts, 1);
  return absl::OkStatus();
}

int64_t PlannedWidth(Operator& op) {
  const std::optional<Replicas> replicas = ReplicasOf(op);
  if (!replicas || !replicas->map.given()) return 0;
  return std::max(replicas->map.columns(),
                  std::clamp<int64_t>(replicas->slots, 0, kMaxExperts) - replicas->map.rows() + 1);
}

Tensor AsPlanned(Operator& op, const Field& constant) {
  if (constant.name != "logical_to_physical_map") return constant.tensor();
  return Tensor::Matrix(DType::kInt32, constant.tensor().rows(), PlannedWidth(op));
}

bool IsPlacementFor(const Field& field, const Tensor& kept) {
  return field.name.starts_with("logical_") && field.tensor().rows() == kept.rows();
}

absl::Status FitReplicas(Operator& op, int64_t width) {
  if (width == 0) return absl::OkStatus();
  const Replicas fitted = *ReplicasOf(op);
  const Tensor map = fitted.map;
  const Tensor counts = fitted.counts;
  RETURN_IF_ERROR(AllocateFor(fitted, map.rows(), width));
  for (int64_t expert = 0; expert < map.rows(); ++expert) {
    const int64_t count = IntegersOf(counts)[expert];
    if (count > width) {
      return Invalid("logical_replica_count[%d] must be at most the plan's width (%d), got %d",
                     expert, width, count);
    }
    fitted.counts.as<int32_t>()[expert] = Narrow(count);
    for (int64_t replica = 0; replica < width; ++replica) {
      fitted.map.as<int32_t>()[expert * width + replica] =
          replica < map.columns()
              ? IntegersOf(map).Below(Narrow(fitted.slots), expert * map.columns() + replica)
              : -1;
    }
  }
  return absl::OkStatus();
}

}  // namespace moeroute::kernels
