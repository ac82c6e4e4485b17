// Malformed and very large requests.
#include "client/shared_memory.h"
#include "kernels/engine/tensor_memory.h"
#include "tests/service/raw_client.h"
#include "transport/wire_limits.h"

namespace moeroute::test {
namespace {

using enum absl::StatusCode;
using Request = v1::TopkSoftmaxRequest;

class Messages : public testing::Test {
 protected:
  void TearDown() override { EXPECT_EQ(OrDie(client_.Ids(InlineTop1())), Values{1}); }

  absl::Status Changed(const std::function<void(Request&, v1::Tensor& logits)>& change) {
    Request request = InlineTop1();
    change(request, *request.mutable_gating_output());
    return client_.Ids(request).status();
  }

  ServerProcess server_{kernels::GpuCount() > 0 ? "cuda:0" : "cpu"};
  RawClient client_{server_.unix_address};
};

#define EXPECT_REFUSED(change, message)                                                            \
  EXPECT_THAT(Changed([]([[maybe_unused]] Request& request, [[maybe_unused]] v1::Tensor& logits) { \
                change;                                                                            \
              }),                                                                                  \
              IsInvalid(message))

TEST_F(Messages, MalformedTensorsAreRefusedByName) {
  EXPECT_REFUSED(request.clear_gating_output(), "gating_output must be a matrix");
  EXPECT_REFUSED(logits.clear_dtype(),
                 "gating_output.dtype must be an enumerator between 1 and 11, got 0");
  EXPECT_REFUSED(request.set_ids_dtype(static_cast<v1::DType>(77)),
                 "ids_dtype must be an enumerator between 1 and 11, got 77");
  EXPECT_REFUSED(logits.add_shape(1), "gating_output must have 1 or 2 dimensions, got 3");
  EXPECT_REFUSED(logits.set_shape(0, -1), "gating_output must have dimensions between 0 and");
  EXPECT_REFUSED(logits.set_shape(0, int64_t{1} << 62),
                 "gating_output must have dimensions between 0 and");
  EXPECT_REFUSED(logits.set_shape(0, 2),
                 "gating_output.data must have 16 bytes for float32 [2, 2], got 8");
  EXPECT_REFUSED(logits.set_buffer_id(1), "gating_output must have data or a buffer_id, got both");
  EXPECT_REFUSED(logits.set_offset_bytes(4),
                 "gating_output.offset_bytes must be 0 without a buffer_id, got 4");
  EXPECT_REFUSED(*request.mutable_out()->mutable_weights() = logits,
                 "out.weights.data must be empty");
  EXPECT_REFUSED(request.set_topk(3), "topk must be between 1 and the expert count (2), got 3");
}

TEST_F(Messages, PlansBelongToTheirSessionUntilReleased) {
  v1::CreatePlanRequest create;
  create.set_session_token(client_.token());
  EXPECT_THAT(client_.Call(&Stub::CreatePlan, create), IsInvalid("operation must hold a request"));
  *create.mutable_operation()->mutable_topk_softmax() = InlineTop1();
  Request request = InlineTop1();
  request.clear_topk();
  request.mutable_call()->set_plan_id(OrDie(client_.Call(&Stub::CreatePlan, create)).plan_id());
  const auto unknown = FailsWith(kNotFound, "call.plan_id must name one of this session's plans");
  RawClient other(server_.unix_address);
  request.mutable_call()->set_session_token(other.token());
  EXPECT_THAT(other.Ids(request), unknown);
  request.mutable_call()->set_session_token(client_.token());
  EXPECT_EQ(OrDie(client_.Ids(request)), Values{1});

  v1::TopkSigmoidRequest another_operator;
  ASSERT_TRUE(another_operator.ParseFromString(request.SerializeAsString()));
  EXPECT_THAT(client_.Call(&Stub::TopkSigmoid, another_operator), IsInvalid("TopkSoftmax"));

  v1::ReleasePlanRequest release;
  release.set_session_token(client_.token());
  release.set_plan_id(request.call().plan_id());
  EXPECT_OK(client_.Call(&Stub::ReleasePlan, release));
  EXPECT_THAT(client_.Ids(request), unknown);
}

TEST_F(Messages, TheLargestPromisedCallsWork) {
  constexpr int64_t kTokens = 262144;
  Random random(1);
  const Tensor some = NormalMatrix(random, 1024, 256, DType::kBfloat16);
  Route op = RouteFor(Models()[0], 0, DType::kBfloat16, random);
  op.block_size = 64;
  op.logits = OrDie(AllocateShared(Tensor::Matrix(DType::kBfloat16, kTokens, 256)));
  ASSERT_EQ(op.logits.span_bytes(), 128 << 20);
  for (int64_t at = 0; at < op.logits.span_bytes(); at += some.span_bytes()) {
    std::copy_n(some.as<char>(), some.span_bytes(), op.logits.as<char>() + at);
  }
  Operator expected = op;
  ASSERT_OK(RunOn(Router::Local(), expected));
  for (const std::string& address : {server_.unix_address, server_.tcp_address}) {
    Operator remote = op;
    ASSERT_OK(RunOn(OrDie(Router::Connect(address)), remote));
    EXPECT_EQ(FirstDifference(remote, expected), "") << address;
  }
}

TEST_F(Messages, TooLargeAnAnswerOrRequestIsRefused) {
  v1::BalancedRequest balanced;
  balanced.set_num_tokens(1 << 20);
  balanced.set_num_experts(64);
  balanced.set_topk(64);
  balanced.set_ep_size(1);
  EXPECT_THAT(
      client_.Call(&Stub::Balanced, balanced),
      FailsWith(kResourceExhausted, "out.weights must keep a message's inline tensors within"));
  EXPECT_THAT(Changed([](Request&, v1::Tensor& logits) {
                logits.mutable_data()->resize(transport::kMaxMessageBytes);
              }),
              FailsWith(kResourceExhausted, "larger than max"));
}

}  // namespace
}  // namespace moeroute::test
