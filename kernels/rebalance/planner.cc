#include "kernels/rebalance/planner.h"

#include <algorithm>
#include <cmath>

#include "kernels/interruption.h"
#include "kernels/pipeline.h"
#include "kernels/rebalance/course.h"
#include "kernels/status.h"

namespace moeroute::kernels {
namespace {

using rebalance::Course;
using rebalance::kEmpty;
using rebalance::Layer;
using rebalance::Sizes;

// Both inputs are copied as they are checked, since a client can change them meanwhile.
absl::StatusOr<std::vector<double>> ReadLoad(const Tensor& given) {
  std::vector<double> load(given.size());
  const bool whole = given.dtype >= DType::kInt32;
  for (int64_t i = 0; i < given.size(); ++i) {
    load[i] = whole ? static_cast<double>(IntegersOf(given)[i]) : FloatsOf(given)[i];
    if (load[i] >= 0 && std::isfinite(load[i])) continue;
    return Invalid("load[%d][%d] must be finite and not negative, got %g", i / given.columns(),
                   i % given.columns(), load[i]);
  }
  return load;
}

// Slots are added, or taken away, at the end.
absl::StatusOr<std::vector<int32_t>> ReadCurrent(const Rebalance& op) {
  const int64_t slots = op.num_physical_experts;
  std::vector<int32_t> current(op.load.rows() * slots, kEmpty);
  for (int64_t layer = 0; op.current.given() && layer < op.current.rows(); ++layer) {
    for (int64_t slot = 0; slot < op.current.columns(); ++slot) {
      const int64_t expert = IntegersOf(op.current)[layer * op.current.columns() + slot];
      if (expert < kEmpty || expert >= op.load.columns()) {
        return Invalid("current[%d][%d] must be -1 or below the expert count (%d), got %d", layer,
                       slot, op.load.columns(), expert);
      }
      if (slot < slots) current[layer * slots + slot] = Narrow(expert);
    }
  }
  return current;
}

void Write(const Layer& layer, int64_t row, const Rebalance::Outputs& out) {
  const Sizes& sizes = layer.sizes();
  const int64_t width = out.logical_to_physical_map.columns();
  int32_t* const slots_of = out.logical_to_physical_map.as<int32_t>() + row * sizes.experts * width;
  std::fill_n(slots_of, sizes.experts * width, -1);
  std::vector<int32_t> listed(sizes.experts);
  for (int32_t slot = 0; slot < sizes.slots; ++slot) {
    const int32_t expert = layer[slot];
    out.physical_to_logical_map.as<int32_t>()[row * sizes.slots + slot] = expert;
    slots_of[expert * width + listed[expert]++] = slot;
  }
  std::ranges::copy(listed, out.logical_replica_count.as<int32_t>() + row * sizes.experts);
  out.balance.as<float>()[row] = static_cast<float>(layer.Balance());
  out.moves.as<int32_t>()[row] = layer.Moves();
}

}  // namespace

absl::Status RebalanceOnCpu(const Rebalance& op) {
  ASSIGN_OR_RETURN(const std::vector<double> load, ReadLoad(op.load));
  ASSIGN_OR_RETURN(const std::vector<int32_t> current, ReadCurrent(op));
  const Sizes sizes = {Narrow(op.load.columns()), Narrow(op.num_physical_experts),
                       Narrow(op.ep_size), Narrow(op.num_nodes), Narrow(op.num_expert_group)};
  std::vector<Course> courses;
  courses.reserve(op.load.rows());
  int64_t fewest = 0;
  for (int64_t row = 0; row < op.load.rows(); ++row) {
    RETURN_IF_ERROR(Interruption::Check());
    Layer layer(sizes, std::span(load).subspan(row * sizes.experts, sizes.experts),
                std::span(current).subspan(row * sizes.slots, sizes.slots));
    fewest += courses.emplace_back(std::move(layer), !op.current.given()).fewest_moves();
  }
  const int64_t most = op.max_moves < 0 ? INT32_MAX : std::min<int64_t>(op.max_moves, INT32_MAX);
  if (most < fewest) {
    return Invalid(
        "max_moves must be at least the %d that fill every slot and give every expert one, got %d",
        fewest, most);
  }
  Course::Finish(courses, op.max_moves < 0 ? std::nullopt : std::optional(most - fewest));
  for (int64_t row = 0; row < op.load.rows(); ++row) Write(courses[row].layer(), row, op.out);
  return absl::OkStatus();
}

}  // namespace moeroute::kernels
