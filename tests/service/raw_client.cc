#include "tests/service/raw_client.h"

namespace moeroute::test {

RawClient::RawClient(const std::string& address)
    : Link(OrDie(transport::Address::Parse(address)), absl::Minutes(2)) {
  CHECK_OK(Open());
}

absl::Status RawClient::Release(uint64_t buffer_id) {
  v1::ReleaseBufferRequest request;
  request.set_session_token(token());
  request.set_buffer_id(buffer_id);
  return CallAsIs(&Stub::ReleaseBuffer, request).status();
}

v1::TopkSoftmaxRequest RawClient::Top1(uint64_t buffer_id, uint64_t offset, int64_t rows,
                                       int64_t experts) {
  v1::TopkSoftmaxRequest request;
  request.mutable_call()->set_session_token(token());
  request.set_topk(1);
  v1::Tensor& logits = *request.mutable_gating_output();
  transport::Describe(Tensor::Matrix(DType::kFloat32, rows, experts), logits);
  logits.set_buffer_id(buffer_id);
  logits.set_offset_bytes(offset);
  return request;
}

absl::StatusOr<Values> RawClient::Ids(const v1::TopkSoftmaxRequest& request) {
  ASSIGN_OR_RETURN(const auto response, CallAsIs(&Stub::TopkSoftmax, request));
  const std::string& bytes = response.ids().data();
  return ValuesOf(Tensor::Vector(DType::kInt32, std::ssize(bytes) / 4, bytes.data()));
}

v1::TopkSoftmaxRequest InlineTop1() {
  const Tensor logits = RowOf({0, 1});
  v1::TopkSoftmaxRequest request;
  request.set_topk(1);
  transport::Describe(logits, *request.mutable_gating_output());
  request.mutable_gating_output()->mutable_data()->assign(logits.as<char>(), logits.span_bytes());
  return request;
}

v1::TopkSoftmaxRequest LongTop1(int64_t rows) {
  v1::TopkSoftmaxRequest request = InlineTop1();
  request.mutable_gating_output()->set_shape(0, rows);
  request.mutable_gating_output()->set_shape(1, 256);
  request.mutable_gating_output()->mutable_data()->assign(rows * 1024, 0);
  return request;
}

}  // namespace moeroute::test
