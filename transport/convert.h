// Operators to and from their messages. A field has the same name in both, so this works by
// reflection and knows no operator.
#pragma once

#include <absl/functional/function_ref.h>
#include <grpcpp/support/status.h>

#include <string_view>

#include "kernels/engine/call.h"
#include "proto/routing.pb.h"

namespace moeroute::transport {

using google::protobuf::Message;

// Gives a tensor that names a buffer its data, device and owner. Its shape has been checked.
using BufferResolver = absl::FunctionRef<absl::Status(const kernels::Field&, const v1::Tensor&)>;
// Says in the message where the tensor's data is. Its dtype and shape are there already.
using TensorPlacer = absl::FunctionRef<absl::Status(const kernels::Field&, v1::Tensor&)>;

// Sets the members that `request` has. Inline inputs point into it; inline outputs get no data.
absl::Status Decode(const Message& request, kernels::Operator& op, BufferResolver resolve);
absl::StatusOr<kernels::Operator> Decode(const v1::Operation& operation, BufferResolver resolve);

absl::Status Encode(kernels::Operator& op, Message& request, TensorPlacer place);
absl::Status Encode(kernels::Operator& op, v1::Operation& operation, TensorPlacer place);

// `name` is as in the request: "out.ids".
v1::Tensor& OutputIn(Message& response, std::string_view name);

// Gives `message` the tensor's dtype and shape.
void Describe(const Tensor& tensor, v1::Tensor& message);
// Sizes the inline data of a described message, and returns the dense tensor that it holds.
Tensor InlineData(const Tensor& shape, v1::Tensor& message);
// Adds the tensor to a count of a message's inline bytes, and refuses it if they are too many.
absl::Status CountInline(std::string_view name, const Tensor& shape, int64_t& bytes);

// gRPC's name for the method that takes such a request.
std::string PathOf(const google::protobuf::Descriptor& request);

inline grpc::Status ToGrpc(const absl::Status& status) {
  return {static_cast<grpc::StatusCode>(status.code()), std::string(status.message())};
}
inline absl::Status FromGrpc(const grpc::Status& status) {
  return {static_cast<absl::StatusCode>(status.error_code()), status.error_message()};
}

}  // namespace moeroute::transport
