#pragma once

#include <absl/status/status.h>
#include <absl/status/statusor.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>

#include <string_view>
#include <utility>

#define RETURN_IF_ERROR(expression)                                         \
  do {                                                                      \
    if (absl::Status failure = (expression); !failure.ok()) return failure; \
  } while (false)

#define MOEROUTE_JOIN_(a, b) a##b
#define MOEROUTE_JOIN(a, b) MOEROUTE_JOIN_(a, b)

// NOLINTBEGIN(bugprone-macro-parentheses): `target` may be a declaration.
#define MOEROUTE_ASSIGN_(result, target, expression) \
  auto result = (expression);                        \
  if (!result.ok()) return result.status();          \
  target = *std::move(result)
// NOLINTEND(bugprone-macro-parentheses)

#define ASSIGN_OR_RETURN(target, expression) \
  MOEROUTE_ASSIGN_(MOEROUTE_JOIN(result_, __LINE__), target, expression)

namespace moeroute {

template <class... Args>
absl::Status Invalid(const absl::FormatSpec<Args...>& format, const Args&... args) {
  return absl::InvalidArgumentError(absl::StrFormat(format, args...));
}

// The same status, with `prefix` before an error's message.
inline absl::Status Prefixed(std::string_view prefix, const absl::Status& status) {
  if (status.ok()) return status;
  return {status.code(), absl::StrCat(prefix, status.message())};
}

}  // namespace moeroute
