// What the gate promises on each kind of device, with values whose sums have to be rounded.
#include <hwy/targets.h>

#include <cmath>
#include <cstring>
#include <numeric>

#include "kernels/engine/tensor_memory.h"
#include "tests/conformance/generator.h"
#include "tests/conformance/ways.h"
#include "tests/support/graph.h"

namespace moeroute::test {
namespace {

using enum DType;

struct Shape {
  int64_t hidden;
  int64_t experts;
  DType states = kBfloat16;
  DType weights = states;
};

// The first few are small enough for the CPU to take at every batch size.
constexpr int kSmallShapes = 4;
constexpr auto kShapes = std::to_array<Shape>({{2048, 128},
                                               {333, 13, kFloat16},
                                               {1032, 33, kBfloat16, kFloat32},
                                               {1, 1, kFloat32},
                                               {7168, 256},
                                               {2880, 32},
                                               {4096, 8, kFloat16},
                                               {5120, 160, kBfloat16, kFloat32},
                                               {3072, 256, kBfloat16, kFloat32},
                                               {6144, 64, kFloat32},
                                               {7168, 896},
                                               {8200, 17, kFloat16},
                                               {1027, 130, kFloat16, kFloat32},
                                               {32768, 9},
                                               {24, 4096}});

std::string NameOf(const Shape& shape) {
  return absl::StrCat(shape.hidden, " x ", shape.experts, ", ", kernels::NameOf(shape.states),
                      " and ", kernels::NameOf(shape.weights));
}

Gate RandomGate(const Shape& shape, int64_t rows, Random& random) {
  return {NormalMatrix(random, rows, shape.hidden, shape.states),
          NormalMatrix(random, shape.experts, shape.hidden, shape.weights),
          shape.experts % 2 == 0 ? Tensor() : NormalVector(random, shape.experts, 1)};
}

// Those rows of a dense host matrix.
Tensor Gather(const Tensor& matrix, const std::vector<int64_t>& rows) {
  Tensor gathered = OrDie(kernels::Allocate(
      Tensor::Matrix(matrix.dtype, std::ssize(rows), matrix.columns()), Device::Cpu()));
  const int64_t bytes = matrix.columns() * SizeOf(matrix.dtype);
  for (size_t i = 0; i < rows.size(); ++i)
    std::memcpy(gathered.as<char>() + i * bytes, matrix.as<char>() + rows[i] * bytes, bytes);
  return gathered;
}

bool SameBits(const Tensor& a, const Tensor& b) {
  return FirstDifference(Gate{.out = {a}}, Gate{.out = {b}}).empty();
}

class GateOn : public testing::TestWithParam<Device> {
 protected:
  void SetUp() override { SKIP_WITHOUT_GPUS(GetParam().cuda_ordinal + 1); }

  static Tensor Place(const Tensor& tensor) {
    return tensor.given() && tensor.device != GetParam()
               ? OrDie(kernels::Clone(tensor, GetParam(), nullptr))
               : tensor;
  }
  // In host memory.
  static Tensor Logits(const Gate& op) {
    const Gate placed = {Place(op.hidden_states), Place(op.gate_weight), Place(op.gate_bias)};
    return OrDie(kernels::Clone(OrDie(Router::Local().Run(placed)).logits, {}, nullptr));
  }

  // The largest error, over the sum of the products' magnitudes.
  static double WorstError(const Gate& op) {
    const Values exact = Reference(op).results["logits"];
    const Operator magnitudes = WithTensors(op, [](const kernels::Field& field) {
      Values values = ValuesOf(field.tensor());
      for (double& value : values) value = std::abs(value);
      return field.tensor().rank == 1 ? VectorOf(values)
                                      : MatrixOf(field.tensor().columns(), values);
    });
    const Values scales = Reference(magnitudes).results["logits"];
    const Values got = ValuesOf(Logits(op));
    double worst = 0;
    for (size_t i = 0; i < exact.size(); ++i) {
      const double error = std::abs(got.at(i) - exact[i]) / scales[i];
      if (std::isnan(error) || error > worst) worst = error;
    }
    return worst;
  }

  Random random_{1};
};

// Half of what two devices may differ by.
constexpr double kMostError = 5e-6;

TEST_P(GateOn, IsCloseToFloat64) {
  for (const Shape& shape : kShapes)
    EXPECT_LE(WorstError(RandomGate(shape, 5, random_)), kMostError) << NameOf(shape);
}

TEST_P(GateOn, IsCloseEvenWhereEveryRoundingGoesOneWay) {
  constexpr int64_t kHidden = 32768;
  for (const DType dtype : {kFloat32, kFloat16, kBfloat16}) {
    Values values;
    for (const double value : {0.1, 1.0 / 3, 1.9999, 0.7071})
      values.insert(values.end(), kHidden, value);
    const Tensor matrix = MatrixOf(kHidden, values, dtype);
    EXPECT_LE(WorstError({matrix, matrix}), kMostError) << kernels::NameOf(dtype);
  }
}

TEST_P(GateOn, GivesATokenTheSameBitsInEveryBatchAndRow) {
  constexpr int64_t kTokens = 7;
  std::vector<int64_t> sizes(70);
  std::iota(sizes.begin(), sizes.end(), 1);
  for (int64_t size = 128; size <= 16384; size *= 2) sizes.insert(sizes.end(), {size, size + 1});
  for (const Shape& shape : kShapes) {
    Gate op = RandomGate(shape, kTokens, random_);
    op.gate_weight = Place(op.gate_weight);
    Set(op.hidden_states, 0, 0, NAN);
    Set(op.hidden_states, 1, shape.hidden - 1, INFINITY);
    const Tensor tokens = op.hidden_states;
    const Tensor expected = Logits(op);
    const bool every_size = GetParam().is_cuda() || &shape - kShapes.data() < kSmallShapes;
    for (const int64_t size : every_size ? sizes : std::vector<int64_t>{1, 2, 9}) {
      std::vector<int64_t> rows(size);
      for (int64_t& row : rows) row = static_cast<int64_t>(random_() % kTokens);
      op.hidden_states = Gather(tokens, rows);
      ASSERT_TRUE(SameBits(Logits(op), Gather(expected, rows)))
          << NameOf(shape) << ", " << size << " tokens";
    }
  }
}

TEST_P(GateOn, GivesTheSameBitsAtAnyAddressAndStride) {
  for (const Shape& shape : kShapes) {
    const Gate op = RandomGate(shape, 3, random_);
    for (const int64_t shift : {1, 8}) {
      Tensor wide =
          MatrixOf(shape.hidden + shift, Values(3 * (shape.hidden + shift), NAN), shape.states);
      for (int64_t i = 0; i < op.hidden_states.size(); ++i) {
        const auto [row, column] = std::div(i, shape.hidden);
        Set(wide, row, column + shift, At(op.hidden_states, row, column));
      }
      wide = Place(wide);
      wide.data = wide.as<char>() + shift * SizeOf(wide.dtype);
      wide.row_stride = std::exchange(wide.shape[1], shape.hidden);
      EXPECT_TRUE(SameBits(Logits({wide, op.gate_weight, op.gate_bias}), Logits(op)))
          << NameOf(shape) << ", shifted by " << shift;
    }
  }
}

TEST_P(GateOn, SpoilsOnlyTheLogitsOfAValueThatIsNotFinite) {
  for (const DType dtype : {kFloat32, kFloat16, kBfloat16}) {
    const Tensor matrix = MatrixOf(2, {1, 2, INFINITY, 1, 1, NAN}, dtype);
    const Values logits = ValuesOf(Logits({matrix, matrix}));
    EXPECT_EQ(logits[0], 5);
    EXPECT_EQ(std::ranges::count_if(logits, [](double x) { return std::isfinite(x); }), 1);
  }
}

TEST_P(GateOn, RoutesAsItsLogitsWould) {
  for (uint64_t seed = 0; seed < 150; ++seed) {
    Generator generate(seed);
    Route op = std::get<Route>(generate.Call(Operator(Route()).index()));
    const Shape shape = {generate.Between(1, 9) * (seed % 2 == 0 ? 8 : 3), op.config.num_experts};
    const Gate gate = RandomGate(shape, op.logits.rows(), random_);
    op.logits = Logits(gate);
    const Route expected = {.out = OrDie(Router::Local().Run(op))};
    op.logits = {};
    op.hidden_states = gate.hidden_states;
    op.gate_weight = gate.gate_weight;
    op.gate_bias = gate.gate_bias;
    Operator placed = CopiedTo(GetParam(), op);
    ASSERT_OK(RunOn(Router::Local(), placed));
    ASSERT_EQ(FirstDifference(placed, expected), "") << "seed " << seed;
  }
}

INSTANTIATE_TEST_SUITE_P(, GateOn, testing::Values(Device::Cpu(), kGpu),
                         [](const auto& info) { return info.param.is_cuda() ? "Cuda" : "Cpu"; });

TEST(GateBits, AreTheSameOnEveryInstructionSet) {
  Random random(2);
  for (const Shape& shape : kShapes) {
    Gate op = RandomGate(
        {shape.hidden, std::min<int64_t>(shape.experts, 19), shape.states, shape.weights}, 6,
        random);
    Set(op.hidden_states, 0, 0, INFINITY);
    Set(op.hidden_states, 1, 0, NAN);
    for (int64_t c = 0; c < shape.hidden; ++c)
      Set(op.hidden_states, 2, c,
          At(op.hidden_states, 2, c) * (shape.states == kFloat16 ? 1e-6 : 1e-39));
    const Tensor expected = OrDie(Router::Local().Run(op)).logits;
    for (const int64_t target : InstructionSets()) {
      hwy::SetSupportedTargetsForTest(target);
      const Tensor logits = OrDie(Router::Local().Run(op)).logits;
      hwy::SetSupportedTargetsForTest(0);
      EXPECT_TRUE(SameBits(logits, expected)) << NameOf(shape) << ", " << hwy::TargetName(target);
    }
  }
}

// The second gate may start before the first, which writes its weights, has ended.
TEST(GateInAGraph, SeesWeightsThatTheKernelBeforeItWrote) {
  SKIP_WITHOUT_GPUS(1);
  Random random(3);
  const auto stream = OrDie(kernels::NewStream(kGpu));
  const Router router = Router::Local();
  Gate maker = std::get<Gate>(CopiedTo(kGpu, RandomGate({4096, 512, kFloat32}, 64, random)));
  maker.out = OrDie(router.Run(maker, {stream.get()}));
  Route op = {.config = {64, 4}, .block_size = 8, .gate_weight = maker.out.logits};
  op.hidden_states = OrDie(kernels::Clone(NormalMatrix(random, 5, 512, kFloat32), kGpu, nullptr));
  Route eager = op;
  op.out = OrDie(router.Run(op, {stream.get()}));
  const Graph graph(stream.get(), [&] {
    EXPECT_OK(router.Run(maker, {stream.get()}));
    EXPECT_OK(router.Run(op, {stream.get()}));
  });
  for (int replay = 0; replay < 5; ++replay) {
    const Tensor fresh = NormalMatrix(random, 64, 4096, kFloat32);
    ASSERT_OK(kernels::Copy(fresh, maker.hidden_states, stream.get()));
    graph.Replay();
    EXPECT_EQ(FirstDifference(op, Route{.out = OrDie(router.Run(eager))}), "");
  }
}

TEST_P(Conformance, AGatePlanHasTheCallersBitsAndItsOwnWeights) {
  Random random(4);
  const Shape shape = {520, 24};
  const Gate first = RandomGate(shape, 9, random);
  Route op = {.config = {24, 3},
              .block_size = 4,
              .hidden_states = Place(first.hidden_states),
              .gate_weight = Place(first.gate_weight)};
  const Plan<Route> plan = OrDie(router_.MakePlan(op, options().stream));
  const auto difference = [&] {
    const Route got = {.out = OrDie(plan.Run({.hidden_states = op.hidden_states}, options()))};
    const Route local = {.out = OrDie(Router::Local().Run(op, options()))};
    Read(got);
    return FirstDifference(got, local);
  };
  EXPECT_EQ(difference(), "");
  const Tensor reloaded = RandomGate(shape, 0, random).gate_weight;
  ASSERT_OK(kernels::Copy(reloaded, op.gate_weight, options().stream));
  EXPECT_EQ(difference(), "out.weights");
  ASSERT_OK(plan.Update({.gate_weight = op.gate_weight}, options().stream));
  EXPECT_EQ(difference(), "");
  EXPECT_THAT(plan.Run({.logits = Place(MatrixOf(24, Values(24)))}, options()),
              IsInvalid("logits must not be given with gate_weight, which takes hidden_states"));
  EXPECT_THAT(plan.Run({.hidden_states = Place(MatrixOf(520, Values(520)))}, options()),
              IsInvalid("hidden_states must have the plan's dtype and columns (bfloat16, 520)"));
}

}  // namespace
}  // namespace moeroute::test
