#pragma once

#include <absl/status/statusor.h>

#include <cstdint>

#include "kernels/tensor.h"

namespace moeroute::kernels {

inline int64_t DenseBytes(const Tensor& shape) { return shape.size() * SizeOf(shape.dtype); }

// A dense tensor with the dtype and shape of `shape`, and no owner.
inline Tensor DenseAt(const Tensor& shape, void* data, Device device) {
  return {.dtype = shape.dtype,
          .rank = shape.rank,
          .shape = shape.shape,
          .data = data,
          .device = device};
}

// Room for a dense tensor in a buffer that holds several, so that the next is well aligned too.
inline int64_t SlotBytes(const Tensor& shape) { return (DenseBytes(shape) + 255) / 256 * 256; }

// A dense tensor of that dtype and shape, which owns uninitialised memory.
absl::StatusOr<Tensor> Allocate(const Tensor& shape, Device device);

// Copies into a dense tensor of the same dtype and shape. If either is on a GPU the copy is only
// queued on `stream`.
absl::Status Copy(const Tensor& from, const Tensor& to, Stream stream);

// Copies host bytes to `device`, and waits for no stream but its own.
absl::Status WriteBytes(const void* from, int64_t bytes, void* to, Device device);

// A dense copy on `device`, complete on return.
absl::StatusOr<Tensor> Clone(const Tensor& from, Device device, Stream stream);

}  // namespace moeroute::kernels
