#include "kernels/checker.h"

#include <algorithm>
#include <cmath>

#include "kernels/size_limits.h"

namespace moeroute::kernels {

bool Checker::Range(std::string_view name, int64_t value, int64_t low, int64_t high,
                    std::string_view high_is) {
  return That(value >= low && value <= high, "%s must be between %d and %s (%d), got %d", name, low,
              high_is, high, value);
}

bool Checker::Divides(std::string_view name, int64_t value, int64_t experts) {
  return That(value >= 1 && experts % value == 0,
              "%s must be a positive divisor of the expert count (%d), got %d", name, experts,
              value);
}

bool Checker::Ranks(int64_t ep_size, int64_t experts) {
  return Range("ep_size", ep_size, 1, experts, "the expert count");
}

bool Checker::FiniteFloat(std::string_view name, double value) {
  return That(std::isfinite(static_cast<float>(value)), "%s must be finite in float32, got %g",
              name, value);
}

bool Checker::HasType(std::string_view name, const Tensor& tensor, DTypes dtypes) {
  if (std::ranges::find(dtypes, tensor.dtype) != dtypes.end()) return ok();
  return OneOf(absl::StrCat(name, ".dtype"), tensor.dtype, dtypes);
}

bool Checker::Matrix(std::string_view name, const Tensor& tensor, DTypes dtypes,
                     std::string_view axes) {
  if (!tensor.given() || tensor.rank != 2) {
    return That(false, "%s must be a matrix %s, got %s", name, axes, tensor.ToString());
  }
  return HasType(name, tensor, dtypes);
}

bool Checker::OptionalVector(std::string_view name, const Tensor& tensor, DTypes dtypes,
                             int64_t size, std::string_view per) {
  if (!tensor.given()) return ok();
  if (tensor.rank != 1 || tensor.rows() != size) {
    return That(false, "%s must have shape [%d] (%s), got %s", name, size, per, tensor.ToString());
  }
  return HasType(name, tensor, dtypes);
}

bool Checker::OptionalByExpert(std::string_view name, const Tensor& tensor, DTypes dtypes,
                               int64_t size) {
  if (tensor.given() && tensor.rank == 2 && tensor.rows() == 1 && tensor.columns() == size)
    return HasType(name, tensor, dtypes);
  return OptionalVector(name, tensor, dtypes, size, "one an expert");
}

bool Checker::Absent(std::string_view name, const Tensor& tensor, std::string_view when) {
  if (!tensor.given()) return ok();
  return That(false, "%s must not be given %s, got %s", name, when, tensor.ToString());
}

bool Checker::Logits(std::string_view name, const Tensor& logits) {
  return Matrix(name, logits, kFloatTypes, "[tokens, experts]") &&
         That(logits.rows() <= kMaxTokens, "%s must have at most %d rows (tokens), got %d", name,
              kMaxTokens, logits.rows()) &&
         That(logits.columns() >= 1 && logits.columns() <= kMaxExperts,
              "%s must have between 1 and %d columns (experts), got %d", name, kMaxExperts,
              logits.columns());
}

bool Checker::Rows(std::string_view name, const Tensor& rows, DTypes dtypes, int64_t most) {
  return Matrix(name, rows, dtypes, "[rows, hidden]") &&
         That(rows.rows() <= most, "%s must have at most %d rows, got %d", name, most,
              rows.rows()) &&
         That(rows.columns() >= 1 && rows.columns() <= kMaxHiddenSize,
              "%s must have between 1 and %d columns, got %d", name, kMaxHiddenSize,
              rows.columns());
}

bool Checker::Routes(int64_t tokens, int64_t columns) {
  return ok() &&
         That(tokens * columns <= kMaxRoutes,
              "tokens times topk must be at most %d, got %d times %d", kMaxRoutes, tokens, columns);
}

bool Checker::TopkIds(const Tensor& topk_ids, const Tensor& live_rows) {
  return Matrix("topk_ids", topk_ids, kIdTypes, "[tokens, topk]") &&
         That(topk_ids.rows() <= kMaxTokens, "topk_ids must have at most %d rows (tokens), got %d",
              kMaxTokens, topk_ids.rows()) &&
         That(topk_ids.columns() >= 1 && topk_ids.columns() <= kMaxExperts,
              "topk_ids must have between 1 and %d columns, got %d", kMaxExperts,
              topk_ids.columns()) &&
         Routes(topk_ids.rows(), topk_ids.columns()) && RowMasks({}, live_rows, topk_ids.rows());
}

bool Checker::TopkWeights(const Tensor& topk_weights, const Tensor& topk_ids) {
  return Matrix("topk_weights", topk_weights, {DType::kFloat32}, "[tokens, topk]") &&
         That(topk_weights.shape == topk_ids.shape,
              "topk_weights must have the shape of topk_ids [%d, %d], got [%d, %d]",
              topk_ids.rows(), topk_ids.columns(), topk_weights.rows(), topk_weights.columns());
}

bool Checker::RowMasks(const Tensor& is_padding, const Tensor& live_rows, int64_t tokens) {
  return OptionalVector("is_padding", is_padding, {DType::kBool, DType::kUint8}, tokens,
                        "one a token") &&
         OptionalVector("live_rows", live_rows, {DType::kInt32}, 1, "a count");
}

bool Checker::Fits(std::string_view name, const Tensor& shape, int64_t most) {
  return ok() &&
         That(shape.size() <= most, "%s must have at most %d elements, but this call needs %d",
              name, most, shape.size());
}

void Checker::Output(std::string_view name, Tensor shape, bool may_be_longer) {
  if (Fits(name, shape, kMaxOutputElements))
    outputs_.push_back({name, std::move(shape), may_be_longer});
}

void Checker::OutputRows(std::string_view name, Tensor shape) {
  if (Fits(name, shape, kMaxRowElements)) outputs_.push_back({name, std::move(shape), false});
}

bool Checker::Reads(const Tensor& table, bool large) const {
  return ok() && table.data != nullptr && !table.device.is_cuda() &&
         (tables_ == Tables::kCheckAll || (tables_ == Tables::kCheckSmall && !large));
}

}  // namespace moeroute::kernels
