// An operator's ListFields() is the one statement of its fields. All that repeats them is held to
// it.
#include <absl/functional/overload.h>
#include <absl/strings/ascii.h>
#include <gmock/gmock.h>

#include <map>

#include "kernels/engine/call.h"
#include "lane/protocol/inputs.h"
#include "proto/routing.pb.h"

namespace moeroute::test {
namespace {

using google::protobuf::Descriptor;
using google::protobuf::FieldDescriptor;
using Types = std::map<std::string, std::string>;

std::vector<std::string> NamesIn(const google::protobuf::EnumDescriptor& type) {
  std::vector<std::string> names;
  for (int number = 1; type.FindValueByNumber(number) != nullptr; ++number)
    names.push_back(absl::AsciiStrToLower(type.FindValueByNumber(number)->name()));
  return names;
}

void Flatten(const Descriptor& message, const std::string& prefix, Types& types) {
  for (int i = 0; i < message.field_count(); ++i) {
    const FieldDescriptor& field = *message.field(i);
    const std::string name = prefix + std::string(field.name());
    if (name == "call" || name == "out.device_uuid") continue;  // The transport's own.
    if (field.message_type() == v1::Tensor::descriptor()) {
      types[name] = "tensor";
    } else if (field.message_type() == nullptr) {
      types[name] = field.type() == FieldDescriptor::TYPE_ENUM
                        ? absl::StrCat(NamesIn(*field.enum_type()).size(), " names")
                        : field.cpp_type_name();
    } else {
      Flatten(*field.message_type(), name + ".", types);
    }
  }
}

template <class Op>
class Fields : public testing::Test {};

template <class... Ops>
testing::Types<Ops...> AsTestTypes(std::variant<Ops...> /*operators*/);
TYPED_TEST_SUITE(Fields, decltype(AsTestTypes(kernels::Operator())));

TYPED_TEST(Fields, AreThoseOfTheRequest) {
  kernels::Operator op = TypeParam();
  Types listed;
  for (const kernels::Field& field : kernels::FieldsOf(op)) {
    const auto* const choice = std::get_if<kernels::EnumPointer>(&field.value);
    listed[std::string(field.name)] =
        choice != nullptr ? absl::StrCat(choice->names.size(), " names")
                          : std::array{"tensor", "int64", "double", "bool"}[field.value.index()];
  }
  Types in_proto;
  Flatten(*v1::Tensor::descriptor()->file()->FindMessageTypeByName(
              absl::StrCat(kernels::NameOfOperator(op), "Request")),
          "", in_proto);
  EXPECT_EQ(in_proto, listed);
}

// A member that the list lacks would be ignored by every transport.
TYPED_TEST(Fields, CoverTheStruct) {
  TypeParam op;
  kernels::FieldList fields;
  kernels::ListFields(op, fields);
  if constexpr (std::is_same_v<TypeParam, Route>)
    fields.Output("only from a lane", op.out.hidden_states);
  std::map<size_t, size_t> sizes = {{sizeof(op), alignof(TypeParam)}};  // By offset.
  const auto add = [&](const void* member, size_t size) {
    sizes[static_cast<const char*>(member) - reinterpret_cast<const char*>(&op)] = size;
  };
  for (const kernels::Field& field : fields) {
    std::visit(
        absl::Overload{[&](kernels::EnumPointer member) { add(member.address, sizeof(int32_t)); },
                       [&](const auto* member) { add(member, sizeof(*member)); }},
        field.value);
  }
  size_t end = 0;
  for (const auto [offset, size] : sizes) {
    EXPECT_LT(offset - end, std::min(size, alignof(TypeParam)))
        << "more than padding lies before byte " << offset;
    end = offset + size;
  }
}

TEST(DTypes, AreThoseOfTheProto) {
  std::vector<std::string> expected(std::begin(kernels::kDTypeNames),
                                    std::end(kernels::kDTypeNames));
  for (std::string& name : expected) name.insert(0, "dtype_");
  EXPECT_EQ(NamesIn(*v1::DType_descriptor()), expected);
}

TEST(RoutesInputs, FitALanesRequest) {
  const Route call;
  EXPECT_LE(std::ranges::count_if(lane::FieldsOf(call), lane::IsRowInput), lane::kMaxInputs);
}

}  // namespace
}  // namespace moeroute::test
