// Helpers for any operator, shared by tests and benchmarks. A failure ends the program.
#pragma once

#include <absl/log/check.h>

#include <functional>
#include <random>
#include <span>
#include <string>

#include "client/router.h"
#include "kernels/engine/call.h"

namespace moeroute::test {

using kernels::Operator;
using Random = std::mt19937_64;

template <class T>
T OrDie(absl::StatusOr<T> result) {
  CHECK_OK(result.status());
  return *std::move(result);
}

struct Model {
  std::string name;
  RouterConfig config;
  bool has_bias = false;
};
// The routers of real models. The first is DeepSeek-V3's.
std::span<const Model> Models();

Tensor NormalMatrix(Random& random, int64_t rows, int64_t columns, DType dtype);
Tensor NormalVector(Random& random, int64_t size, double deviation, DType dtype = DType::kFloat32);
// With normal logits, and a small normal bias if the model has one.
Route RouteFor(const Model& model, int64_t rows, DType dtype, Random& random);

// Runs it, and leaves the outputs in op.out.
absl::Status RunOn(const Router& router, Operator& op, const CallOptions& options = {});
// The same call with every tensor replaced.
Operator WithTensors(Operator op, const std::function<Tensor(const kernels::Field&)>& replace);
Operator CopiedTo(Device device, const Operator& op);
// The name of the first output whose bits differ; empty if there is none.
std::string FirstDifference(Operator a, Operator b);

}  // namespace moeroute::test
