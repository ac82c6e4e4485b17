#pragma once

#include <absl/status/statusor.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "kernels/cuda/runtime.h"

#define SKIP_WITHOUT_GPUS(count)                                          \
  if (::moeroute::kernels::GpuCount() < (count))                          \
  GTEST_SKIP() << "needs " << (count) << " GPU(s), and this machine has " \
               << ::moeroute::kernels::GpuCount()

#define ASSERT_OK(result) ASSERT_EQ(::moeroute::test::StatusOf(result), absl::OkStatus())
#define EXPECT_OK(result) EXPECT_EQ(::moeroute::test::StatusOf(result), absl::OkStatus())

namespace moeroute::test {

inline constexpr Device kGpu = Device::Cuda(0);

inline absl::Status StatusOf(const absl::Status& status) { return status; }
template <class T>
absl::Status StatusOf(const absl::StatusOr<T>& result) {
  return result.status();
}

MATCHER_P2(FailsWith, code, text, "") {
  const absl::Status status = StatusOf(arg);
  *result_listener << status;
  return status.code() == code && status.message().find(text) != std::string_view::npos;
}

inline auto IsInvalid(const std::string& text) {
  return FailsWith(absl::StatusCode::kInvalidArgument, text);
}

}  // namespace moeroute::test
