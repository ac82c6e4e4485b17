// Speaks the wire protocol with none of the client library's care, to test the server's own checks.
#pragma once

#include <functional>

#include "memory/region.h"
#include "tests/reference/values.h"
#include "tests/support/calls.h"
#include "tests/support/matchers.h"
#include "tests/support/process.h"
#include "transport/link.h"

namespace moeroute::test {

using transport::Stub;

class RawClient : public transport::Link {
 public:
  explicit RawClient(const std::string& address);

  absl::Status Release(uint64_t buffer_id);

  // Top-1 of float32 logits at an offset in a buffer.
  v1::TopkSoftmaxRequest Top1(uint64_t buffer_id, uint64_t offset, int64_t rows, int64_t experts);
  // The ids of the answer.
  absl::StatusOr<Values> Ids(const v1::TopkSoftmaxRequest& request);
};

// Top-1 of one inline row, whose best expert is 1.
v1::TopkSoftmaxRequest InlineTop1();
// Top-1 of inline rows of zeros, a KiB each.
v1::TopkSoftmaxRequest LongTop1(int64_t rows);

}  // namespace moeroute::test
