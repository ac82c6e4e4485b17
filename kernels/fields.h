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
  // For parameters.
  bool SameAs(const Field& other) const;
  void Assign(const Field& other) const;
  std::string ToString() const;

  std::string_view name;  // As in the request message: "topk", "config.topk", "out.ids".
  Role role;
  std::variant<Tensor*, int64_t*, double*, bool*, EnumPointer> value;
  bool is_row_mask = false;
};

inline constexpr size_t kMaxFields = 64;  // Of an operator.

class FieldList : public absl::InlinedVector<Field, kMaxFields> {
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
    emplace_back(name, Role::kInput, &tensor, true);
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
