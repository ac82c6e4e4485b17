// Drives both sides of a merged lane that carries hidden states.
#pragma once

#include <absl/time/clock.h>

#include "kernels/engine/tensor_memory.h"
#include "tests/lanes/fixture.h"
#include "tests/lanes/merged.h"

namespace moeroute::test {

// The bytes of a dense matrix on any device, with zeros for the rows that are not live.
inline std::string BytesOf(const Tensor& matrix, const Route& batch = {}) {
  const Tensor copy = OrDie(kernels::Clone(matrix, Device::Cpu(), nullptr));
  std::string bytes(copy.as<char>(), kernels::DenseBytes(copy));
  const int64_t live = batch.live_rows.given() ? *batch.live_rows.as<int32_t>() : copy.rows();
  for (auto at = static_cast<size_t>(live * copy.columns() * SizeOf(copy.dtype)); at < bytes.size();
       ++at)
    bytes[at] = 0;
  return bytes;
}

inline Tensor RowsAt(Tensor matrix, int64_t first, int64_t rows) {
  matrix.data = matrix.as<char>() + first * matrix.stride() * SizeOf(matrix.dtype);
  matrix.shape[0] = rows;
  return matrix;
}

// Its owner waits so long for the sources, and for the server.
inline LaneOptions Carrying(int64_t sources, absl::Duration timeout, int64_t hidden_size = 64,
                            DType dtype = DType::kBfloat16, int64_t max_tokens = 40) {
  return {.max_tokens = max_tokens,
          .timeout = timeout,
          .sources = sources,
          .hidden_size = hidden_size,
          .hidden_dtype = dtype,
          .source_timeout = timeout};
}

// In a test of `Lanes`.
#define MERGED_WITH(options) \
  Merged(Open({*plan_}, options), router_, *plan_, prototype_, device(), stream_.get())
#define EXCHANGE(options) Exchange(MERGED_WITH(options), options)

// Takes the parts of a step one by one. Each names what is wrong, if anything is.
class Exchange : public Merged {
 public:
  Exchange(Merged merged, const LaneOptions& options)
      : Merged(std::move(merged)), options_(options), sent_(sources.size()) {}

  Tensor Tokens(int64_t rows) {
    return NormalMatrix(random_, rows, options_.hidden_size, options_.hidden_dtype);
  }

  void Submit(size_t source, const Route& batch, const StepName& name, bool routed = true) {
    sent_[source] = Tokens(batch.logits.rows());
    Send(source, routed ? batch : Route{.live_rows = batch.live_rows}, name, sent_[source]);
  }

  std::string Wait(const std::vector<Route>& batches, const StepName& name, bool routed = true) {
    CHECK_OK(lane.Expect(routed ? std::optional(plan_) : std::nullopt, RowsOf(batches),
                         Numbered(name), stream_));
    const Route::Outputs outputs = OrDie(lane.Wait(stream_));
    CHECK_OK(kernels::Synchronize(device_, stream_));
    batches_ = batches;
    std::string expected;
    for (size_t source = 0; source < batches.size(); ++source) {
      const int64_t rows = batches[source].logits.rows();
      const bool fits = sent_[source].given() && sent_[source].rows() == rows;
      expected += BytesOf(fits ? sent_[source] : Tokens(rows), batches[source]);
    }
    if (BytesOf(outputs.hidden_states) != expected) return "hidden_states";
    reply_ = Tokens(outputs.hidden_states.rows());
    if (routed) return Difference(outputs, batches);
    return outputs.ids.given() ? "ids" : "";
  }

  // Sends the batches too, and leaves the server time to route them.
  std::string WaitLate(const std::vector<Route>& batches) {
    CHECK_OK(lane.Expect(plan_, RowsOf(batches), Numbered({}), stream_));
    for (size_t source = 0; source < batches.size(); ++source) Submit(source, batches[source], {});
    absl::SleepFor(absl::Milliseconds(5));
    const Route::Outputs outputs = OrDie(lane.Wait(stream_));
    CHECK_OK(lane.Reply(outputs.hidden_states, stream_));
    const std::string wrong = Difference(outputs, batches);
    for (size_t source = 0; source < batches.size(); ++source) CHECK_OK(Receive(source).first);
    return wrong;
  }

  absl::Status TryReply(bool latest = false) {
    const Tensor placed = OrDie(kernels::Clone(reply_, device_, stream_));
    absl::Status status = lane.Reply(placed, stream_, latest);
    status.Update(lane.Check(stream_));
    return status;
  }
  void Reply(bool latest = false) { CHECK_OK(TryReply(latest)); }

  // How a source's step ends, and what it receives, over noise.
  std::pair<absl::Status, Tensor> Receive(size_t source, bool latest = false) {
    const Tensor output = OrDie(kernels::Clone(Tokens(sent_[source].rows()), device_, stream_));
    absl::Status status = sources[source].Receive(output, stream_, latest);
    status.Update(sources[source].Check(stream_));
    return {status, OrDie(kernels::Clone(output, Device::Cpu(), stream_))};
  }

  // The error of a step that must fail, and leave nothing but NaN.
  absl::Status Failure(size_t source) {
    const auto [status, output] = Receive(source);
    EXPECT_THAT(ValuesOf(output), testing::Each(testing::IsNan()));
    return status;
  }

  bool ReceivesItsRows(size_t source, bool latest = false) {
    int64_t first = 0;
    for (size_t earlier = 0; earlier < source; ++earlier) first += batches_[earlier].logits.rows();
    const auto [status, output] = Receive(source, latest);
    return status.ok() && BytesOf(output) == BytesOf(RowsAt(reply_, first, sent_[source].rows()),
                                                     batches_[source]);
  }

  std::string Finish() {
    Reply();
    for (size_t source = 0; source < sources.size(); ++source) {
      if (!ReceivesItsRows(source)) return absl::StrCat("the reply to source ", source);
    }
    return "";
  }

  std::string Whole(const std::vector<Route>& batches, const StepName& name, bool routed = true) {
    for (size_t source = 0; source < batches.size(); ++source)
      Submit(source, batches[source], name, routed);
    const std::string wrong = Wait(batches, name, routed);
    return wrong + Finish();
  }

 private:
  LaneOptions options_;
  Random random_{2};
  std::vector<Tensor> sent_;
  std::vector<Route> batches_;
  Tensor reply_;
};

}  // namespace moeroute::test
