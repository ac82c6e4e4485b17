#include "transport/convert.h"

#include <absl/functional/overload.h>
#include <absl/strings/strip.h>

#include "kernels/engine/tensor_memory.h"
#include "transport/wire_limits.h"

namespace moeroute::transport {
namespace {

using google::protobuf::DownCastMessage;
using google::protobuf::FieldDescriptor;
using google::protobuf::Reflection;
using kernels::EnumPointer;
using kernels::Field;
using kernels::Role;

// The message that holds a field, and the field's descriptor. `Holder` is Message or const Message.
template <class Holder>
std::pair<Holder*, const FieldDescriptor*> Locate(Holder& message, std::string_view name) {
  const size_t dot = name.find('.');
  const FieldDescriptor* first = message.GetDescriptor()->FindFieldByName(name.substr(0, dot));
  if (dot == std::string_view::npos) return {&message, first};
  if constexpr (std::is_const_v<Holder>) {
    return Locate(message.GetReflection()->GetMessage(message, first), name.substr(dot + 1));
  } else {
    return Locate(*message.GetReflection()->MutableMessage(&message, first), name.substr(dot + 1));
  }
}

// On the wire an enumerator is one more than in C++, so that 0 means "not given".
absl::StatusOr<int32_t> DecodeEnum(std::string_view name, std::string_view suffix, int number,
                                   kernels::Names names) {
  if (number >= 1 && number <= std::ssize(names)) return number - 1;
  return Invalid("%s%s must be an enumerator between 1 and %d, got %d", name, suffix, names.size(),
                 number);
}

absl::Status DecodeTensor(const v1::Tensor& message, const Field& field, BufferResolver resolve) {
  Tensor& tensor = field.tensor();
  ASSIGN_OR_RETURN(const int32_t dtype,
                   DecodeEnum(field.name, ".dtype", message.dtype(), kernels::NamesOf(DType())));
  tensor = {.dtype = static_cast<DType>(dtype),
            .rank = message.shape_size(),
            .row_stride = message.row_stride()};
  std::copy_n(message.shape().begin(), std::min(tensor.rank, 2), tensor.shape.begin());
  RETURN_IF_ERROR(kernels::CheckShape(field));
  if (message.buffer_id() != 0) {
    if (message.data().empty()) return resolve(field, message);
    return Invalid("%s must have data or a buffer_id, got both", field.name);
  }
  if (message.offset_bytes() != 0) {
    return Invalid("%s.offset_bytes must be 0 without a buffer_id, got %d", field.name,
                   message.offset_bytes());
  }
  if (field.role == Role::kOutput) {
    if (message.data().empty()) return absl::OkStatus();
    return Invalid("%s.data must be empty, got %d bytes", field.name, message.data().size());
  }
  if (std::ssize(message.data()) != tensor.span_bytes()) {
    return Invalid("%s.data must have %d bytes for %s, got %d", field.name, tensor.span_bytes(),
                   tensor.ToString(), message.data().size());
  }
  tensor.data = const_cast<char*>(message.data().data());
  return absl::OkStatus();
}

}  // namespace

absl::Status Decode(const Message& request, kernels::Operator& op, BufferResolver resolve) {
  for (const Field& field : kernels::FieldsOf(op)) {
    const auto [holder, member] = Locate(request, field.name);
    const Reflection& reflect = *holder->GetReflection();
    if (!reflect.HasField(*holder, member)) continue;
    absl::Status status;
    std::visit(
        absl::Overload{[&](Tensor*) {
                         status = DecodeTensor(
                             DownCastMessage<v1::Tensor>(reflect.GetMessage(*holder, member)),
                             field, resolve);
                       },
                       [&](int64_t* value) { *value = reflect.GetInt64(*holder, member); },
                       [&](double* value) { *value = reflect.GetDouble(*holder, member); },
                       [&](bool* value) { *value = reflect.GetBool(*holder, member); },
                       [&](EnumPointer value) {
                         const absl::StatusOr<int32_t> decoded = DecodeEnum(
                             field.name, "", reflect.GetEnumValue(*holder, member), value.names);
                         status = decoded.status();
                         if (decoded.ok()) value.Set(*decoded);
                       }},
        field.value);
    RETURN_IF_ERROR(status);
  }
  return absl::OkStatus();
}

absl::StatusOr<kernels::Operator> Decode(const v1::Operation& operation, BufferResolver resolve) {
  const FieldDescriptor* chosen =
      v1::Operation::descriptor()->FindFieldByNumber(operation.request_case());
  if (chosen == nullptr) return Invalid("operation must hold a request, got none");
  std::string_view name = chosen->message_type()->name();
  name.remove_suffix(std::string_view("Request").size());
  ASSIGN_OR_RETURN(kernels::Operator op, kernels::OperatorNamed(name));
  RETURN_IF_ERROR(
      Decode(v1::Operation::GetReflection()->GetMessage(operation, chosen), op, resolve));
  return op;
}

absl::Status Encode(kernels::Operator& op, Message& request, TensorPlacer place) {
  for (const Field& field : kernels::FieldsOf(op)) {
    if (field.role != Role::kParameter && !field.tensor().given()) continue;
    const auto [holder, member] = Locate(request, field.name);
    const Reflection& reflect = *holder->GetReflection();
    absl::Status status;
    std::visit(
        absl::Overload{
            [&](Tensor* value) {
              auto& message = DownCastMessage<v1::Tensor>(*reflect.MutableMessage(holder, member));
              Describe(*value, message);
              status = place(field, message);
            },
            [&](const int64_t* value) { reflect.SetInt64(holder, member, *value); },
            [&](const double* value) { reflect.SetDouble(holder, member, *value); },
            [&](const bool* value) { reflect.SetBool(holder, member, *value); },
            [&](EnumPointer value) { reflect.SetEnumValue(holder, member, value.Get() + 1); }},
        field.value);
    RETURN_IF_ERROR(status);
  }
  return absl::OkStatus();
}

absl::Status Encode(kernels::Operator& op, v1::Operation& operation, TensorPlacer place) {
  const std::string type = absl::StrCat(kernels::NameOfOperator(op), "Request");
  const FieldDescriptor* chosen = v1::Operation::descriptor()->field(0);
  while (chosen->message_type()->name() != type) {
    chosen = v1::Operation::descriptor()->field(chosen->index() + 1);
  }
  return Encode(op, *v1::Operation::GetReflection()->MutableMessage(&operation, chosen), place);
}

v1::Tensor& OutputIn(Message& response, std::string_view name) {
  const auto [holder, member] = Locate(response, name.substr(name.find('.') + 1));
  return DownCastMessage<v1::Tensor>(*holder->GetReflection()->MutableMessage(holder, member));
}

void Describe(const Tensor& tensor, v1::Tensor& message) {
  message.set_dtype(static_cast<v1::DType>(static_cast<int>(tensor.dtype) + 1));
  message.mutable_shape()->Assign(tensor.shape.begin(), tensor.shape.begin() + tensor.rank);
}

Tensor InlineData(const Tensor& shape, v1::Tensor& message) {
  message.mutable_data()->resize(kernels::DenseBytes(shape));
  return kernels::DenseAt(shape, message.mutable_data()->data(), Device::Cpu());
}

absl::Status CountInline(std::string_view name, const Tensor& shape, int64_t& bytes) {
  bytes += kernels::DenseBytes(shape);
  if (bytes <= kMaxInlineBytes) return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrFormat(
      "%s must keep a message's inline tensors within %d bytes, but brings them to %d; share it "
      "as a buffer, over a Unix socket",
      name, kMaxInlineBytes, bytes));
}

std::string PathOf(const google::protobuf::Descriptor& request) {
  return absl::StrCat("/", request.file()->service(0)->full_name(), "/",
                      absl::StripSuffix(request.name(), "Request"));
}

}  // namespace moeroute::transport
