#include <algorithm>
#include <utility>

#include "kernels/fields.h"
#include "kernels/group/stage.h"
#include "kernels/placement/stages.h"
#include "kernels/size_limits.h"
#include "kernels/spread/stage.h"

namespace moeroute::kernels {
namespace {

void CheckEntries(const MapExperts& op, Checker& check) {
  if (!check.Reads(op.logical_replica_count)) return;
  const Integers counts = IntegersOf(op.logical_replica_count);
  const Integers map = IntegersOf(op.logical_to_physical_map);
  const int64_t width = op.logical_to_physical_map.columns();
  int64_t replicas = 0;
  for (int64_t expert = 0; expert < op.logical_replica_count.size() && check.ok(); ++expert) {
    const int64_t count = counts[expert];
    check.That(count >= 0 && count <= width,
               "logical_replica_count[%d] must be between 0 and the map's width (%d), got %d",
               expert, width, count);
    if (check.ok()) replicas += count;
    for (int64_t replica = 0; replica < count && check.Reads(op.logical_to_physical_map);
         ++replica) {
      const int64_t physical = map[expert * width + replica];
      check.That(physical >= 0 && physical < op.num_physical_experts,
                 "logical_to_physical_map[%d][%d] must be an id below num_physical_experts (%d), "
                 "got %d",
                 expert, replica, op.num_physical_experts, physical);
    }
  }
  check.That(op.replica_choice == ReplicaChoice::kHash || replicas <= op.num_physical_experts,
             "logical_replica_count must add up to at most num_physical_experts (%d) with "
             "least_loaded, got %d",
             op.num_physical_experts, replicas);
}

bool CheckChoice(const MapExperts& op, Checker& check) {
  using enum ReplicaChoice;
  return check.OneOf("replica_choice", op.replica_choice, {kHash, kLeastLoaded}) &&
         (op.replica_choice == kHash ||
          check.Range("ep_size", op.ep_size, 1, std::min(op.num_physical_experts, kMaxSpreadRanks),
                      "the most for least_loaded"));
}

}  // namespace

bool CheckReplicas(const MapExperts& op, Checker& check) {
  const Tensor& map = op.logical_to_physical_map;
  if (check.Matrix("logical_to_physical_map", map, kIdTypes, "[experts, replicas]") &&
      check.Range("logical_to_physical_map's row count", map.rows(), 1, kMaxExperts) &&
      check.Range("logical_to_physical_map's column count", map.columns(), 1, kMaxExperts) &&
      check.That(op.logical_replica_count.given(),
                 "logical_replica_count must be given with logical_to_physical_map, got nothing") &&
      check.OptionalVector("logical_replica_count", op.logical_replica_count, kIdTypes, map.rows(),
                           "one a row of the map") &&
      check.Range("num_physical_experts", op.num_physical_experts, 1, kMaxExperts) &&
      CheckChoice(op, check)) {
    CheckEntries(op, check);
  }
  return check.ok();
}

void LowerReplicas(const MapExperts& op, Pipeline& pipeline) {
  SelectArgs& args = pipeline.Find<SelectStage>()->args;
  if (op.replica_choice == ReplicaChoice::kLeastLoaded) {
    pipeline.Add<SpreadStage>().args = {
        .ids = args.ids,
        .routes = args.rows * args.columns,
        .columns = Divisor(args.columns),
        .topk = args.topk,
        .experts = args.experts,
        .replica_map = IntegersOf(op.logical_to_physical_map),
        .replica_count = IntegersOf(op.logical_replica_count),
        .max_replicas = Narrow(op.logical_to_physical_map.columns()),
        .slots = Narrow(op.num_physical_experts),
        .rank_count = Narrow(op.ep_size),
        .ranks = Partition(op.num_physical_experts, op.ep_size),
        .shared_per_rank = std::exchange(args.shared_per_rank, false)};
    return;
  }
  args.replica_map = IntegersOf(op.logical_to_physical_map);
  args.replica_count = IntegersOf(op.logical_replica_count);
  args.max_replicas = Narrow(op.logical_to_physical_map.columns());
  args.physical_experts = Narrow(op.num_physical_experts);
}

void ListFields(MapExperts& op, FieldList& fields) {
  fields.Input("topk_ids", op.topk_ids);
  fields.Constant("logical_to_physical_map", op.logical_to_physical_map);
  fields.Constant("logical_replica_count", op.logical_replica_count);
  fields.RowMask("is_padding", op.is_padding);
  fields.Input("live_rows", op.live_rows);
  fields.Parameter("num_physical_experts", op.num_physical_experts);
  fields.Parameter("replica_choice", op.replica_choice);
  fields.Parameter("ep_size", op.ep_size);
  fields.Output("out.ids", op.out.ids);
  fields.Output("out.load", op.out.load);
}

void Validate(const MapExperts& op, Checker& check) {
  const Tensor& ids = op.topk_ids;
  if (check.TopkIds(ids, op.live_rows) && check.RowMasks(op.is_padding, {}, ids.rows()) &&
      CheckReplicas(op, check)) {
    check.Output("out.ids", Tensor::Matrix(ids.dtype, ids.rows(), ids.columns()));
    check.Output("out.load", Tensor::Vector(DType::kInt32, op.num_physical_experts));
  }
}

void Lower(const MapExperts& op, Pipeline& pipeline) {
  SelectArgs& args = AddSelect(pipeline, {}, op.out.ids, op.is_padding, op.live_rows);
  args.mode = SelectMode::kGiven;
  args.experts = Narrow(op.logical_to_physical_map.rows());
  args.topk = Narrow(op.topk_ids.columns());
  args.table = IntegersOf(op.topk_ids);
  LowerReplicas(op, pipeline);
  AddGroup(pipeline, op.out.ids, {}, op.num_physical_experts).counts = op.out.load.as<int32_t>();
}

}  // namespace moeroute::kernels
