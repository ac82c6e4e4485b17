// An operator lists its fields once. The wire format, plans, staging, lanes and the Python
// bindings all work from that list, so none of them has code for a particular operator.
#pragma once

#include <absl/container/inlined_vector.h>

#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>
#include <type_traits>
#include <variant>

#include "kernels/names.h"
#include "kernels/tensor.h"

namespace moeroute::kernels {

enum class Role : uint8_t {
  kParameter,
  kInput,        // Changes from call to call.
  kActivations,  // An input that may have a row stride: logits or hidden states.
  kConstant,     // An input that a plan copies.
  kOutput,
};

// Points to a member of any enum in names.h.
struct EnumPointer {
  int32_t Get() const {
    int32_t value = 0;
    std::memcpy(&value, address, sizeof(value));
    return value;
  }
  void Set(int32_t value) const { std::memcpy(address, &value, sizeof(value)); }

  void* address;
  Names names;
};

struct Field {
  Tensor& tensor() const { return *std::get<Tensor*>(value); }
  bool is_row_mask() const { return optional_dtype == DType::kUint8; }

  // For parameters.
  bool SameAs(const Field& other) const;
  void Assign(const Field& other) const;
  std::string ToString() const;

  std::string_view name;  // As in the request message: "topk", "config.topk", "out.ids".
  Role role;
  std::variant<Tensor*, int64_t*, double*, bool*, EnumPointer> value;
  // For an input with a row for each token that any call may bring or leave out: the dtype in which
  // a lane keeps it, and its columns, or 0 for a vector.
  DType optional_dtype = DType::kNone;
  int32_t optional_columns = 0;
};

// An operator may have more, at the cost of an allocation.
inline constexpr size_t kInlinedFields = 96;

class FieldList : public absl::InlinedVector<Field, kInlinedFields> {
 public:
  template <class T>
  void Parameter(std::string_view name, T& value) {
    if constexpr (std::is_enum_v<T>) {
      emplace_back(name, Role::kParameter, EnumPointer{&value, NamesOf(value)});
    } else {
      emplace_back(name, Role::kParameter, &value);
    }
  }
  void Input(std::string_view name, Tensor& tensor) { emplace_back(name, Role::kInput, &tensor); }
  // An optional input of a byte for each row. Leaving it out means the same as zeros.
  void RowMask(std::string_view name, Tensor& tensor) {
    emplace_back(name, Role::kInput, &tensor, DType::kUint8);
  }
  // An optional input of so many ids for each row. With no columns, the call cannot have it.
  void RowIds(std::string_view name, Tensor& tensor, int64_t columns) {
    emplace_back(name, Role::kInput, &tensor, columns > 0 ? DType::kInt64 : DType::kNone,
                 static_cast<int32_t>(columns));
  }
  void Activations(std::string_view name, Tensor& tensor) {
    emplace_back(name, Role::kActivations, &tensor);
  }
  void Constant(std::string_view name, Tensor& tensor) {
    emplace_back(name, Role::kConstant, &tensor);
  }
  void Output(std::string_view name, Tensor& tensor) { emplace_back(name, Role::kOutput, &tensor); }

  // Null if there is no such field.
  const Field* Find(std::string_view name) const;
  // The fields that hold a tensor at present.
  FieldList GivenTensors() const;
};

}  // namespace moeroute::kernels
