#include "tests/support/negate.h"

#include "kernels/cuda/launch.cuh"

namespace moeroute::test {
namespace {

__global__ void Negate(float* values, int count, const int* only_if) {
  kernels::AwaitEarlierKernels();
  if (kernels::SwitchedOff(only_if)) return;
  for (int i = threadIdx.x; i < count; i += blockDim.x) values[i] = -values[i];
}

}  // namespace

cudaError_t LoadNegate(const kernels::GpuInfo& gpu) { return kernels::LoadKernels(gpu, Negate); }

cudaError_t LaunchNegate(float* values, int count, const int* only_if,
                         const kernels::Queue& queue) {
  return kernels::Launch(Negate, {1, 4}, queue, values, count, only_if);
}

}  // namespace moeroute::test
