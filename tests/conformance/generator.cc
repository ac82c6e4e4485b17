#include "tests/conformance/generator.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace moeroute::test {

using enum ScoringFunc;

int64_t Generator::Between(int64_t low, int64_t high) {
  return std::uniform_int_distribution<int64_t>(low, high)(random_);
}

int64_t Generator::DivisorOf(int64_t number, int64_t most) {
  int64_t divisor = Between(1, std::min(number, most));
  while (number % divisor != 0) --divisor;
  return divisor;
}

int64_t Generator::RanksFor(int64_t experts) {
  return experts >= 8 && Sometimes() ? 8 * Between(1, std::min<int64_t>(experts / 8, 16))
                                     : Between(1, std::min<int64_t>(experts, 8));
}

Tensor Generator::Logits(int64_t rows, int64_t experts, bool coarse) {
  const int64_t gap = OneOf({0, 0, 1, 4, 7});
  Tensor logits = NormalMatrix(random_, rows, experts + gap, FloatType());
  logits.shape[1] = experts;
  logits.row_stride = experts + gap;
  for (int64_t row = 0; row < rows; ++row) {
    const double grid = coarse || Sometimes(4) ? OneOf({1, 8}) : 0;  // For many ties.
    const int wild_one_in = Sometimes(4) ? OneOf({1, 2, 50}) : 0;
    for (int64_t e = 0; e < experts; ++e) {
      if (grid > 0) Set(logits, row, e, std::round(At(logits, row, e) * grid) / grid);
      if (wild_one_in == 0 || !Sometimes(wild_one_in)) continue;
      Set(logits, row, e,
          OneOf<double>({NAN, INFINITY, -INFINITY, -0.0, 39.5, -39.5, 40, -50, 200, -200, 1e30}));
    }
  }
  return logits;
}

Tensor Generator::Eighths(int64_t rows, int64_t columns, DType dtype) {
  Values values(rows * columns);
  for (double& value : values) value = static_cast<double>(Between(-16, 16)) / 8;
  return MatrixOf(columns, values, dtype);
}

int64_t Generator::HiddenSize(int64_t rows) {
  const int64_t most = std::clamp<int64_t>(100000 / (rows + 1), 16, 2600);
  const int64_t unit = std::min<int64_t>(OneOf({1, 16, 128}), most / 16 * 16);
  return unit * Between(1, most / unit);
}

Tensor Generator::States(int64_t rows, int64_t hidden, DType dtype) {
  const int64_t gap = OneOf({0, 0, 0, 1, 8});
  Tensor states = NormalMatrix(random_, rows, hidden + gap, dtype);
  states.shape[1] = hidden;
  states.row_stride = hidden + gap;
  for (int64_t row = 0; row < rows; ++row) {
    const auto scale = OneOf<double>({1, 1, 1, 0, 1e-3, 1e-12, 1e-40, 3e4, 1e37});
    for (int64_t i = 0; i < hidden; ++i) Set(states, row, i, At(states, row, i) * scale);
    if (Sometimes(4))
      Set(states, row, Between(0, hidden - 1),
          OneOf<double>({NAN, INFINITY, -INFINITY, -0.0, 6e4}));
  }
  return states;
}

Tensor Generator::Bias(int64_t experts, DType dtype) {
  if (Sometimes(3)) return {};
  if (Sometimes(6)) return VectorOf(Values(experts, OneOf({0, -2})), dtype);
  Tensor bias = NormalVector(random_, experts, OneOf({0.1, 1.0}), dtype);
  if (Sometimes(6))
    Set(bias, Between(0, experts - 1), 0, OneOf<double>({NAN, INFINITY, -INFINITY}));
  const int unmasked_one_in = Sometimes(6) ? OneOf({2, 10, 50}) : 1;
  for (int64_t e = 0; e < experts; ++e) {
    if (!Sometimes(unmasked_one_in)) Set(bias, e, 0, -INFINITY);
  }
  return bias;
}

Tensor Generator::Padding(int64_t rows) {
  if (!Sometimes(3)) return {};
  const DType dtype = OneOf({DType::kBool, DType::kUint8});
  Values flags(rows);
  for (double& flag : flags) flag = OneOf({0, 0, dtype == DType::kBool ? 1 : 200});
  return VectorOf(flags, dtype);
}

Tensor Generator::LiveRows(int64_t rows) {
  if (!Sometimes(4)) return {};
  return VectorOf({static_cast<double>(Between(-1, rows + 1))}, DType::kInt32);
}

Tensor Generator::Ids(int64_t rows, int64_t columns, int64_t experts) {
  const int64_t lowest = Sometimes(4) ? std::max<int64_t>(experts - 3, 0) : 0;
  const auto count = static_cast<double>(experts);
  Values ids(rows * columns);
  for (double& id : ids) {
    id = Sometimes(20) ? OneOf<double>({-1, -7, count, 0x1p31 - 1, 0x1p32 + 0x1p31})
                       : static_cast<double>(Between(lowest, experts - 1));
  }
  return MatrixOf(columns, ids, IdType());
}

Tensor Generator::ExpertMap(int64_t experts) {
  if (Sometimes()) return {};
  Values map(experts);
  for (double& local : map) local = static_cast<double>(Sometimes(3) ? -1 : Between(0, experts));
  return VectorOf(map, DType::kInt32);
}

MapExperts Generator::Placement(int64_t experts) {
  const int64_t physical = std::min<int64_t>(experts + OneOf({0, 3, 32, 300}), 4000);
  Values slots(physical);
  std::iota(slots.begin(), slots.end(), 0);
  std::ranges::shuffle(slots, random_);
  constexpr int64_t kWidth = 40;
  Values map(experts * kWidth, -1);
  Values counts(experts, 0);
  const int64_t hot = Between(0, experts - 1);
  for (int64_t i = 0; i < physical; ++i) {
    const int64_t e = i < experts ? i : Sometimes(4) ? hot : Between(0, experts - 1);
    if (counts[e] < kWidth && !Sometimes(200))
      map[e * kWidth + static_cast<int64_t>(counts[e]++)] = slots[i];
  }
  return {.logical_to_physical_map = MatrixOf(kWidth, map, IdType()),
          .logical_replica_count = VectorOf(counts, IdType()),
          .num_physical_experts = physical,
          .replica_choice = ReplicaChoice::kLeastLoaded,
          .ep_size = RanksFor(physical)};
}

MapExperts Generator::Replicas(int64_t experts) {
  if (Sometimes()) return Placement(experts);
  const int64_t width = Between(1, 4);
  const int64_t physical = std::min<int64_t>(experts + Between(0, 40), 4000);
  Values map(experts * width, -1);
  Values counts(experts);
  for (int64_t e = 0; e < experts; ++e) {
    const int64_t count = Between(0, width);
    counts[e] = static_cast<double>(count);
    for (int64_t i = 0; i < count; ++i)
      map[e * width + i] = static_cast<double>(Between(0, physical - 1));
  }
  return {.logical_to_physical_map = MatrixOf(width, map, IdType()),
          .logical_replica_count = VectorOf(counts, IdType()),
          .num_physical_experts = physical};
}

Route Generator::Selection(bool grouped, ScoringFunc scoring) {
  RouterConfig config = {.num_experts = experts_,
                         .topk = topk_,
                         .scoring_func = scoring,
                         .renormalize = Sometimes(),
                         .routed_scaling_factor = OneOf({1.0, 2.5, -0.3})};
  // With hundreds of picks, only coarse logits leave the reference gaps that it can be sure of.
  const bool many = !grouped && topk_ > 64;
  Route op = {.logits = Logits(rows_, experts_, many),
              .is_padding = Padding(rows_),
              .live_rows = LiveRows(rows_),
              .ids_dtype = IdType()};
  if (!many) op.bias = Bias(experts_, grouped ? FloatType() : DType::kFloat32);
  if (grouped) {
    config.num_expert_group = DivisorOf(experts_, 32);
    config.topk_group = Between(1, config.num_expert_group);
    const int64_t size = experts_ / config.num_expert_group;
    config.topk = std::min<int64_t>({topk_, size * config.topk_group, 32});
    config.group_score = OneOf({GroupScore::kAuto, GroupScore::kTop2Sum, GroupScore::kMax});
  } else {
    config.select_on_logits = !op.bias.given() && Sometimes();
  }
  op.config = config;
  return op;
}

void Generator::Fill(GroupedTopk& op) {
  const Route route = Selection(true, OneOf({kNone, kSigmoid, kSoftmax}));
  const RouterConfig& config = route.config;
  op = {route.logits,
        route.bias,
        route.is_padding,
        route.live_rows,
        config.num_expert_group,
        config.topk_group,
        config.topk,
        config.renormalize,
        config.routed_scaling_factor,
        config.scoring_func,
        config.group_score,
        experts_ <= 256 && Sometimes() ? Precision::kInput : Precision::kFp32,
        route.ids_dtype};
}

template <ScoringFunc kScoring>
void Generator::Fill(FlatTopk<kScoring>& op) {
  const Route route = Selection(false, kScoring);
  op = {route.logits,
        route.bias,
        route.is_padding,
        route.live_rows,
        topk_,
        route.config.renormalize,
        route.config.routed_scaling_factor,
        route.config.select_on_logits,
        route.ids_dtype};
}

void Generator::Fill(TopkHash& op) {
  const int64_t vocabulary = Between(1, 50);
  op = {Logits(rows_, experts_, false),
        Ids(rows_, 1, vocabulary),
        Ids(vocabulary, topk_, experts_),
        Padding(rows_),
        LiveRows(rows_),
        Sometimes(),
        1.5,
        IdType()};
  op.input_ids.rank = 1;
}

void Generator::Fill(Balanced& op) {
  const int64_t ranks = RanksFor(experts_);
  const int64_t least = (topk_ + ranks - 1) / ranks;
  const int64_t topn =
      Sometimes() || least > experts_ / ranks ? 0 : Between(least, experts_ / ranks);
  op = {LiveRows(rows_), rows_, experts_, topk_, ranks, Between(0, ranks - 1), topn, IdType()};
}

void Generator::Fill(MapExperts& op) {
  op = Replicas(experts_);
  op.topk_ids = Ids(rows_, topk_, experts_);
  op.is_padding = Padding(rows_);
  op.live_rows = LiveRows(rows_);
}

void Generator::Fill(AppendSharedExperts& op) {
  const int64_t experts = std::min<int64_t>(experts_, 3900);
  const bool per_rank = Sometimes();
  const int64_t ranks = RanksFor(experts);
  op = {NormalMatrix(random_, rows_, topk_, DType::kFloat32),
        Ids(rows_, topk_, experts),
        Padding(rows_),
        LiveRows(rows_),
        experts,
        per_rank ? 1 : OneOf({0, 1, 2, 40}),
        0.25,
        per_rank,
        ranks,
        Between(0, ranks - 1)};
}

void Generator::Fill(DispatchLayout& op) {
  op = {Ids(rows_, topk_, experts_), LiveRows(rows_), experts_, RanksFor(experts_)};
}

void Generator::Fill(DispatchPlan& op) {
  const int64_t ranks = DivisorOf(experts_, 64);
  op = {Ids(rows_, topk_, experts_), NormalMatrix(random_, rows_, topk_, DType::kFloat32),
        LiveRows(rows_), ranks, experts_ / ranks};
}

void Generator::Fill(AlignBlockSize& op) {
  op = {Ids(rows_, topk_, experts_),   ExpertMap(experts_), LiveRows(rows_), experts_,
        OneOf({1, 2, 3, 16, 64, 100}), Sometimes()};
}

void Generator::Fill(Route& op) {
  const bool grouped = experts_ % 2 == 0 && Sometimes();
  op = Selection(
      grouped, grouped ? OneOf({kSigmoid, kSoftmax}) : OneOf({kSigmoid, kSoftmax, kSqrtSoftplus}));
  if (!grouped && Sometimes(5)) {
    TopkHash hash;
    Fill(hash);
    op.config = {.num_experts = experts_,
                 .topk = topk_,
                 .scoring_func = kSqrtSoftplus,
                 .renormalize = hash.renormalize,
                 .hash_routing = true};
    op.bias = {};
    op.input_ids = hash.input_ids;
    op.tid2eid = hash.tid2eid;
  }
  AddStages(op);
}

Route Generator::UnusualRoute() {
  experts_ = OneOf({2, 16, 60, 128, 384, 1100});
  topk_ = Between(1, std::min<int64_t>(experts_, OneOf({2, 8, 40})));
  rows_ = Between(1, 12);
  const int64_t kind = Between(0, 5);
  Route op =
      Selection(kind == 5, kind == 5 ? kSoftmax : OneOf({kSigmoid, kSoftmax, kSqrtSoftplus}));
  RouterConfig& config = op.config;
  config.renormalize_epsilon = OneOf({0.0, 1e-20, 1e-6});
  config.renormalize_floor = OneOf({0.0, 1e-12, 0.5});
  if (kind == 0) {
    config.rule = Rule::kBiasedLogits;
  } else if (kind == 1) {
    config.rule = Rule::kEachGroup;
    config.num_expert_group = config.topk_group = DivisorOf(std::gcd(experts_, topk_), 32);
  } else if (kind == 2) {
    config.rule = Rule::kSparseMixer;
    config.jitter = OneOf({0.0, 0.01, 0.3});
    config.scoring_func = kSoftmax;
    config.topk = std::min<int64_t>(topk_, 2);
    op.bias = {};
  } else if (kind == 3) {
    config = {.num_experts = experts_,
              .topk = topk_,
              .scoring_func = kSigmoid,
              .renormalize = true,
              .num_shared_logits = OneOf({1, 2, 35})};
    op.logits = Logits(rows_, experts_ + config.num_shared_logits, false);
  }
  if (kind >= 4 || Sometimes(3))
    op.expert_scale = NormalVector(random_, op.logits.columns(), 1, FloatType());
  if (Sometimes(3)) config.logit_scale = OneOf({0.17, -2.0});
  if (Sometimes(3)) config.logit_softcap = OneOf({3.0, 30.0});
  if (Sometimes(3)) op.replay_ids = Ids(rows_, config.topk, experts_);
  if (op.replay_ids.given() && Sometimes()) {
    Values ids = ValuesOf(op.replay_ids);
    for (double& id : ids) id = std::clamp(id, -1.0, 4096.0);
    op.replay_ids =
        MatrixOf(config.topk, ids, OneOf({DType::kUint8, DType::kInt16, DType::kUint16}));
  }
  if (Sometimes()) AddStages(op);
  return op;
}

void Generator::Fill(Gate& op) {
  const int64_t most = std::clamp<int64_t>(200000 / experts_ / (rows_ + 4), 2, 1200);
  const int64_t hidden = Sometimes() ? Between(1, most) : 8 * Between(1, (most + 7) / 8);
  const int64_t gap = OneOf({0, 0, 1, 8});
  op.hidden_states = Eighths(rows_, hidden + gap, FloatType());
  op.hidden_states.shape[1] = hidden;
  op.hidden_states.row_stride = hidden + gap;
  op.gate_weight = Eighths(experts_, hidden, OneOf({op.hidden_states.dtype, DType::kFloat32}));
  op.gate_bias = Bias(experts_, FloatType());
}

void Generator::Fill(Rebalance& op) {
  const int64_t layers = Between(0, 3);
  const int64_t experts = std::min<int64_t>(experts_, 128);
  op.num_expert_group = DivisorOf(experts, 8);
  op.num_nodes = DivisorOf(op.num_expert_group, 4);
  op.ep_size = op.num_nodes * Between(1, 8);
  op.num_physical_experts = ((experts - 1) / op.ep_size + Between(1, 3)) * op.ep_size;
  Values load(layers * experts);
  const int64_t most = OneOf({0, 2, 200, 200});
  for (double& each : load) each = static_cast<double>(Between(0, most) * (Sometimes(50) ? 64 : 1));
  op.load = MatrixOf(experts, load, Sometimes() ? IdType() : FloatType());
  if (Sometimes(3)) return;
  const int64_t slots = Sometimes(4) ? Between(1, 200) : op.num_physical_experts;
  Values current(layers * slots);
  const bool in_turn = Sometimes();
  for (int64_t i = 0; i < std::ssize(current); ++i)
    current[i] = static_cast<double>(in_turn ? i % slots % experts : Between(-1, experts - 1));
  op.current = MatrixOf(slots, current, IdType());
  const bool is_whole = in_turn && slots == op.num_physical_experts;
  if (is_whole && Sometimes()) op.max_moves = Between(0, slots);
}

void Generator::Fill(Quantize& op) {
  const int64_t hidden = HiddenSize(rows_);
  op = {States(rows_, hidden, FloatType()),
        OneOf<int64_t>({0, DivisorOf(hidden, hidden), std::gcd(hidden, OneOf({32, 128, 512}))}),
        Sometimes(), Sometimes()};
}

void Generator::Fill(Permute& op) {
  topk_ = std::min<int64_t>(topk_, 12);
  op = {.topk_ids = Ids(rows_, topk_, experts_),
        .expert_map = ExpertMap(experts_),
        .live_rows = LiveRows(rows_),
        .num_experts = experts_,
        .block_size = OneOf({1, 2, 3, 16})};
  if (op.expert_map.given() && Sometimes()) op.num_local_experts = Between(1, experts_);
  if (Sometimes(8)) return;
  const int64_t tokens =
      std::exchange(rows_, rows_ * topk_ + std::min(rows_ * topk_, experts_) * op.block_size / 4);
  Quantize rows;
  Fill(rows);
  op.hidden_states = rows.hidden_states;
  op.hidden_states.shape[0] = tokens;
  const int64_t hidden = op.hidden_states.columns();
  if (Sometimes(4)) return;
  op.transposed_scales = rows.transposed_scales;
  if (Sometimes(3)) {
    Values codes(tokens * hidden);
    for (double& code : codes) code = static_cast<double>(Between(0, 255));
    op.hidden_states = MatrixOf(hidden, codes, DType::kFloat8);
    op.scales = NormalMatrix(random_, tokens, DivisorOf(hidden, 200), DType::kFloat32);
  } else {
    op.group_size = rows.group_size;
    op.power_of_two = rows.power_of_two;
  }
}

void Generator::Fill(Combine& op) {
  topk_ = Sometimes(4) ? 9 : std::min<int64_t>(topk_, 40);  // Nine have their own kernel.
  const bool in_order = Sometimes();
  const int64_t rows = in_order ? rows_ * topk_ : Between(1, rows_ * topk_ + 2);
  const int64_t hidden = HiddenSize(rows_ * topk_);
  op = {.rows = States(rows, hidden, FloatType()), .topk = topk_, .scale = OneOf({1.0, 2.5, -0.3})};
  if (!Sometimes(3)) op.weights = NormalMatrix(random_, rows_, topk_, DType::kFloat32);
  if (!in_order) op.row_of_route = Ids(rows_, topk_, rows);
  if (Sometimes()) op.shared = States(rows_, hidden, op.rows.dtype);
  if (Sometimes()) return;
  op.topk = 0;
  op.topk_ids = Ids(rows_, topk_, experts_);
  op.expert_map = ExpertMap(experts_);
}

void Generator::AddStages(Route& op) {
  int64_t experts = op.config.num_experts;
  if (Sometimes(3)) {
    const MapExperts replicas = Replicas(experts);
    op.logical_to_physical_map = replicas.logical_to_physical_map;
    op.logical_replica_count = replicas.logical_replica_count;
    op.replica_choice = replicas.replica_choice;
    experts = op.num_physical_experts = replicas.num_physical_experts;
  }
  op.ep_size = RanksFor(experts);
  op.ep_rank = Between(0, op.ep_size - 1);
  op.balanced = !op.replay_ids.given() && Sometimes(6);
  const bool pools = op.balanced && experts - experts % op.ep_size >= op.config.topk && Sometimes();
  op.topn_per_rank = pools ? experts / op.ep_size : 0;
  op.record_load = Sometimes();
  experts += op.config.num_shared_logits;
  if (experts < 3900 && op.config.num_shared_logits == 0 && Sometimes()) {
    op.shared_per_rank = Sometimes();
    op.num_shared_experts = op.shared_per_rank ? 1 : Between(1, 2);
    op.shared_weight = 0.5;
    experts += op.shared_per_rank ? op.ep_size : op.num_shared_experts;
  }
  op.dispatch_layout = Sometimes();
  op.dispatch_plan = experts + op.ep_size <= 4096 && Sometimes();
  if (Sometimes(4)) return;
  op.block_size = OneOf({1, 3, 64});
  op.expert_map = ExpertMap(experts);
  op.map_after = Sometimes();
}

Operator Generator::Call(size_t kind) {
  experts_ = Sometimes() ? Between(1, OneOf({12, 300, 1100}))
                         : OneOf({8, 64, 128, 160, 256, 384, 512, 896, 1024, 4096});
  topk_ = Between(1, std::min<int64_t>(experts_, OneOf({2, 8, 8, 8, 32, 32, 40, 4096})));
  rows_ = Between(0, std::min<int64_t>(OneOf({3, 20, 150, 700}), 40000 / experts_));
#define MOEROUTE_BLANK(Op) Op(),
  Operator op = std::vector<Operator>{MOEROUTE_OPERATORS(MOEROUTE_BLANK)}.at(kind);
  std::visit([this](auto& call) { Fill(call); }, op);
  return op;
}

}  // namespace moeroute::test
