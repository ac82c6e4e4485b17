#pragma once

#include <absl/container/inlined_vector.h>

#include <initializer_list>
#include <string_view>

#include "kernels/names.h"
#include "kernels/status.h"
#include "kernels/tensor.h"

namespace moeroute::kernels {

using DTypes = std::initializer_list<DType>;
inline constexpr DTypes kFloatTypes = {DType::kFloat32, DType::kFloat16, DType::kBfloat16};
inline constexpr DTypes kIdTypes = {DType::kInt32, DType::kUint32, DType::kInt64};

// An output that a call produces.
struct OutputShape {
  std::string_view name;
  Tensor shape;        // Without data.
  bool may_be_longer;  // A longer vector is accepted, and filled to its end.
};
using OutputShapes = absl::InlinedVector<OutputShape, 16>;

// What an operator's Validate() states its rules to. Keeps the first broken one. Each check
// returns whether all is well so far, and does nothing after a failure.
class Checker {
 public:
  // When a plan is made, tables get the checks that are too slow for every call.
  enum class Tables : uint8_t { kCheckSmall, kCheckAll, kTrust };

  explicit Checker(Tables tables) : tables_(tables) {}

  template <class... Args>
  bool That(bool holds, const absl::FormatSpec<Args...>& format, const Args&... args) {
    if (ok() && !holds) status_ = Invalid(format, args...);
    return ok();
  }
  // `high_is` says where the upper bound comes from, as in "the expert count".
  bool Range(std::string_view name, int64_t value, int64_t low, int64_t high,
             std::string_view high_is = "the limit");
  bool Divides(std::string_view name, int64_t value, int64_t experts);
  bool Ranks(int64_t ep_size, int64_t experts);
  bool FiniteFloat(std::string_view name, double value);
  template <class Enum>
  bool OneOf(std::string_view name, Enum value, std::initializer_list<Enum> allowed) {
    for (const Enum candidate : allowed) {
      if (candidate == value) return ok();
    }
    std::string list;
    for (const Enum candidate : allowed)
      absl::StrAppend(&list, list.empty() ? "" : ", ", NameOf(candidate));
    return That(false, "%s must be one of (%s), got %s", name, list, NameOf(value));
  }

  // A required matrix; `axes` names its dimensions, as in "[tokens, experts]".
  bool Matrix(std::string_view name, const Tensor& tensor, DTypes dtypes, std::string_view axes);
  // An optional vector; `per` says what it has an element for, as in "one an expert".
  bool OptionalVector(std::string_view name, const Tensor& tensor, DTypes dtypes, int64_t size,
                      std::string_view per);
  // The same for a value an expert, which a checkpoint may hold as a row.
  bool OptionalByExpert(std::string_view name, const Tensor& tensor, DTypes dtypes, int64_t size);
  bool Absent(std::string_view name, const Tensor& tensor, std::string_view when);

  // Rules that several operators share.
  bool Logits(std::string_view name, const Tensor& logits);
  bool Rows(std::string_view name, const Tensor& rows, DTypes dtypes, int64_t most);
  bool Routes(int64_t tokens, int64_t columns);
  bool TopkIds(const Tensor& topk_ids, const Tensor& live_rows);
  bool TopkWeights(const Tensor& topk_weights, const Tensor& topk_ids);
  bool RowMasks(const Tensor& is_padding, const Tensor& live_rows, int64_t tokens);

  void Output(std::string_view name, Tensor shape, bool may_be_longer = false);
  // One of hidden states, which may be larger.
  void OutputRows(std::string_view name, Tensor shape);

  // Whether to check the elements of `table`. Those in GPU memory are bounds-checked when used.
  bool Reads(const Tensor& table, bool large = false) const;

  bool ok() const { return status_.ok(); }
  const absl::Status& status() const { return status_; }
  OutputShapes& outputs() { return outputs_; }

 private:
  bool HasType(std::string_view name, const Tensor& tensor, DTypes dtypes);

  bool Fits(std::string_view name, const Tensor& shape, int64_t most);

  Tables tables_;
  absl::Status status_;
  OutputShapes outputs_;
};

}  // namespace moeroute::kernels
