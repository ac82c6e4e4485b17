// One call of an operator on a caller's own arrays. Python's objects (py_arrays.h) and the values
// of torch's dispatcher (torch_abi.h) differ only in their `Arrays`, which has:
//   Array                    an owning handle, false when empty;
//   View(name, array, use)   its Tensor, or that of a copy if its layout needs one;
//   Make(like, name, shape)  a new array of the library of `like`, whose memory `shape` gets;
//   StreamOf(array, gpu)     the stream that its library works on at present.
#pragma once

#include <array>

#include "kernels/engine/call.h"
#include "kernels/status.h"

namespace moeroute::python {

// The first two allow a copy, and the second gaps between rows.
enum class Use : uint8_t { kRead, kReadRows, kReadInPlace, kWrite };

// Gives a view its row stride, if the kernels can take an array with these strides.
inline bool TakeStrides(Tensor& view, const int64_t* strides, Use use) {
  if (view.size() == 0) return true;
  view.row_stride = view.rows() > 1 ? strides[0] : view.columns();
  return (view.columns() == 1 || strides[1] == 1) &&
         (use == Use::kReadRows ? view.row_stride >= view.columns()
                                : view.row_stride == view.columns());
}

template <class Arrays>
class Call {
 public:
  using Array = typename Arrays::Array;

  explicit Call(kernels::Operator blank)
      : op_(std::move(blank)), fields_(kernels::FieldsOf(op_)), arrays_(fields_.size()) {}
  Call(const Call&) = delete;

  kernels::Operator& op() { return op_; }
  const kernels::FieldList& fields() const { return fields_; }
  // What was given or made for a field.
  Array& array(const kernels::Field& field) { return arrays_.at(&field - fields_.data()); }
  const Tensor& like() const { return like_view_; }

  absl::Status Give(const kernels::Field& field, Array given) {
    using enum kernels::Role;
    const Use use = field.role == kOutput        ? Use::kWrite
                    : field.role == kActivations ? Use::kReadRows
                                                 : Use::kRead;
    ASSIGN_OR_RETURN(field.tensor(),
                     Arrays::View(field.name, array(field) = std::move(given), use));
    return absl::OkStatus();
  }

  // For a call that may have no input: an array that its outputs are to be like. `view` may be no
  // more than its device.
  void GiveLike(Array like, Tensor view) {
    like_ = std::move(like);
    like_view_ = std::move(view);
  }

  // It runs on the stream of its first array that is on a GPU. Outputs are made like its first.
  CallOptions options() {
    CallOptions options;
    const Array* first = nullptr;
    const auto note = [&](const Array& one, const Tensor& view) {
      if (!one) return;
      if (first == nullptr) first = &one;
      if (!view.device.is_cuda() || options.device.is_cuda()) return;
      options.device = view.device;
      options.stream = Arrays::StreamOf(one, view.device);
    };
    for (const kernels::Field& field : fields_) {
      if (field.role == kernels::Role::kOutput) note(like_, like_view_);
      if (array(field)) note(array(field), field.tensor());
    }
    options.allocate = [this, first](std::string_view name,
                                     Tensor shape) -> absl::StatusOr<Tensor> {
      ASSIGN_OR_RETURN(array(*fields_.Find(name)), Arrays::Make(first, name, shape));
      return shape;
    };
    return options;
  }

 private:
  kernels::Operator op_;
  const kernels::FieldList fields_;
  absl::InlinedVector<Array, kernels::kInlinedFields> arrays_;
  Array like_ = {};
  Tensor like_view_;
};

}  // namespace moeroute::python
