#include "kernels/engine/tensor_memory.h"

#include <cstdlib>
#include <cstring>

#include "kernels/cuda/runtime.h"

namespace moeroute::kernels {

absl::StatusOr<Tensor> Allocate(const Tensor& shape, Device device) {
  Tensor tensor = DenseAt(shape, nullptr, device);
  if (shape.size() == 0) return tensor;
  if (device.is_cuda()) {
    RETURN_IF_ERROR(OnDevice(device, [&] {
      return CudaStatus(cudaMalloc(&tensor.data, DenseBytes(shape)), "allocating GPU memory");
    }));
    tensor.owner = {tensor.data, [device](void* data) {
                      const DeviceScope scope(device);
                      cudaFree(data);
                    }};
    return tensor;
  }
  tensor.data = std::malloc(DenseBytes(shape));
  if (tensor.data == nullptr) return absl::ErrnoToStatus(ENOMEM, "allocating " + shape.ToString());
  tensor.owner = {tensor.data, std::free};
  return tensor;
}

absl::Status Copy(const Tensor& from, const Tensor& to, Stream stream) {
  if (from.size() == 0) return absl::OkStatus();
  const int64_t rows = from.dense() ? 1 : from.rows();
  const int64_t row_bytes = DenseBytes(from) / rows;
  const int64_t pitch = from.stride() * SizeOf(from.dtype);
  if (!from.device.is_cuda() && !to.device.is_cuda()) {
    for (int64_t row = 0; row < rows; ++row) {
      std::memcpy(to.as<char>() + row * row_bytes, from.as<char>() + row * pitch, row_bytes);
    }
    return absl::OkStatus();
  }
  return OnDevice(from.device.is_cuda() ? from.device : to.device, [&] {
    if (rows > 1 && pitch <= INT32_MAX) {
      return CudaStatus(cudaMemcpy2DAsync(to.data, row_bytes, from.data, pitch, row_bytes, rows,
                                          cudaMemcpyDefault, stream),
                        "copying a tensor");
    }
    for (int64_t row = 0; row < rows; ++row) {
      RETURN_IF_ERROR(
          CudaStatus(cudaMemcpyAsync(to.as<char>() + row * row_bytes, from.as<char>() + row * pitch,
                                     row_bytes, cudaMemcpyDefault, stream),
                     "copying a tensor"));
    }
    return absl::OkStatus();
  });
}

absl::Status WriteBytes(const void* from, int64_t bytes, void* to, Device device) {
  ASSIGN_OR_RETURN(const std::shared_ptr<CUstream_st> stream, NewStream(device));
  RETURN_IF_ERROR(Copy(Tensor::Vector(DType::kUint8, bytes, from),
                       Tensor::Vector(DType::kUint8, bytes, to, device), stream.get()));
  return Synchronize(device, stream.get());
}

absl::StatusOr<Tensor> Clone(const Tensor& from, Device device, Stream stream) {
  const Device gpu = from.device.is_cuda() ? from.device : device;
  RETURN_IF_ERROR(RefuseCapture(gpu, stream, "copying a constant"));
  ASSIGN_OR_RETURN(Tensor copy, Allocate(from, device));
  RETURN_IF_ERROR(Copy(from, copy, stream));
  RETURN_IF_ERROR(Synchronize(gpu, stream));
  return copy;
}

}  // namespace moeroute::kernels
