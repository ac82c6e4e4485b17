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

void Merged::Send(size_t source, const Route& inputs, const StepName& name,
                  const Tensor& hidden_states) {
  const Route placed = std::get<Route>(CopiedTo(device_, inputs));
  const Tensor tokens =
      hidden_states.given() ? OrDie(kernels::Clone(hidden_states, device_, stream_)) : Tensor();
  CHECK_OK(sources[source].Submit(placed, tokens, name, stream_));
  CHECK_OK(kernels::Synchronize(device_, stream_));
}

std::string Merged::Receive(const std::vector<Route>& batches, const StepName& name) {
  CHECK_OK(lane.Expect(plan_, RowsOf(batches), name, stream_));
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
  Values weights;
  Values ids;
  for (const Route& batch : batches) {
    Route call = prototype;
    for (const auto member :
         {&Route::logits, &Route::live_rows, &Route::is_padding, &Route::input_ids})
      call.*member = batch.*member;
    const Route::Outputs own = OrDie(Router::Local().Run(call));
    std::ranges::copy(ValuesOf(own.weights), std::back_inserter(weights));
    std::ranges::copy(ValuesOf(own.ids), std::back_inserter(ids));
  }
  const int64_t columns = outputs.ids.columns();
  const Tensor all_ids = MatrixOf(columns, ids, DType::kInt32);
  const auto aligned = prototype.block_size == 0
                           ? AlignBlockSize::Outputs()
                           : OrDie(Router::Local().Run(AlignBlockSize{
                                 .topk_ids = all_ids,
                                 .num_experts = std::max(prototype.config.num_experts,
                                                         prototype.num_physical_experts),
                                 .block_size = prototype.block_size}));
  return FirstDifference(
      Route{.out = outputs},
      Route{.out = {MatrixOf(columns, weights), all_ids, aligned.sorted_token_ids,
                    aligned.experts_ids, aligned.num_tokens_post_pad}});
}

Route Dead(Route batch) {
  batch.live_rows = VectorOf({0}, DType::kInt32);
  return batch;
}

}  // namespace moeroute::test
