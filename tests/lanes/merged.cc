#include "tests/lanes/merged.h"

#include "kernels/cuda/runtime.h"
#include "kernels/engine/tensor_memory.h"
#include "tests/reference/values.h"
#include "tests/support/calls.h"

namespace moeroute::test {

Merged::Merged(Lane opened, const Router& router, Plan<Route> plan, Route prototype, Device device,
               Stream stream)
    : lane(std::move(opened)),
      plan_(std::move(plan)),
      prototype_(std::move(prototype)),
      device_(device),
      stream_(stream) {
  for (size_t source = 0; source < lane.stats().missed_steps.size(); ++source)
    sources.push_back(OrDie(LaneSource::Join(router, OrDie(lane.Ticket(std::ssize(sources))))));
}

StepName Merged::Numbered(const StepName& name, std::optional<size_t> source) {
  return std::holds_alternative<std::monostate>(name.step) ? StepName{++calls_[source], 0} : name;
}

void Merged::Send(size_t source, const Route& inputs, const StepName& name,
                  const Tensor& hidden_states) {
  const Route placed = std::get<Route>(CopiedTo(device_, inputs));
  const Tensor tokens =
      hidden_states.given() ? OrDie(kernels::Clone(hidden_states, device_, stream_)) : Tensor();
  CHECK_OK(sources[source].Submit(placed, tokens, Numbered(name, source), stream_));
  CHECK_OK(kernels::Synchronize(device_, stream_));
}

std::string Merged::Receive(const std::vector<Route>& batches, const StepName& name) {
  CHECK_OK(lane.Expect(plan_, RowsOf(batches), Numbered(name), stream_));
  return Difference(OrDie(lane.Wait(stream_)), batches);
}

std::string Merged::Step(const std::vector<Route>& batches) {
  for (size_t source = 0; source < batches.size(); ++source) Send(source, batches[source]);
  return Receive(batches);
}

std::string Merged::Difference(const Route::Outputs& outputs,
                               const std::vector<Route>& batches) const {
  CHECK_OK(kernels::Synchronize(device_, stream_));
  return MergedDifference(outputs, prototype_, batches);
}

std::vector<int64_t> Merged::RowsOf(const std::vector<Route>& batches) {
  std::vector<int64_t> rows(batches.size());
  std::ranges::transform(batches, rows.begin(), [](const Route& one) { return one.logits.rows(); });
  return rows;
}

std::string MergedDifference(const Route::Outputs& outputs, const Route& prototype,
                             const std::vector<Route>& batches) {
  Values logits;
  Values padding;
  Values input_ids;
  std::map<size_t, float> dead_weights;  // By row.
  for (const Route& batch : batches) {
    const auto append = [](const Values& more, Values& to) {
      to.insert(to.end(), more.begin(), more.end());
    };
    const int64_t rows = batch.logits.rows();
    append(ValuesOf(batch.logits), logits);
    append(batch.is_padding.given() ? ValuesOf(batch.is_padding) : Values(rows), padding);
    if (batch.input_ids.given()) append(ValuesOf(batch.input_ids), input_ids);
    const int64_t live = batch.live_rows.given() ? *batch.live_rows.as<int32_t>() : rows;
    for (size_t row = padding.size() - rows + std::max<int64_t>(live, 0); row < padding.size();
         ++row) {
      padding[row] = 1;
      dead_weights[row] = live < 0 ? NAN : 0;
    }
  }
  Route call = prototype;
  call.logits = MatrixOf(prototype.logits.columns(), logits, batches[0].logits.dtype);
  call.is_padding = VectorOf(padding, DType::kUint8);
  if (prototype.config.hash_routing) call.input_ids = VectorOf(input_ids, DType::kInt64);
  const Route::Outputs local = OrDie(Router::Local().Run(call));
  const int64_t columns = local.weights.columns();
  for (const auto [row, weight] : dead_weights)
    std::fill_n(local.weights.as<float>() + row * columns, columns, weight);
  return FirstDifference(Route{.out = outputs}, Route{.out = local});
}

Route Lost(Route batch) {
  batch.live_rows = VectorOf({-1}, DType::kInt32);
  return batch;
}

Route Dead(Route batch) {
  batch.live_rows = VectorOf({0}, DType::kInt32);
  return batch;
}

}  // namespace moeroute::test
