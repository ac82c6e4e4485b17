// Row times stride needs more than 32 bits.
#include <sys/mman.h>

#include "kernels/engine/tensor_memory.h"
#include "tests/reference/values.h"
#include "tests/support/calls.h"
#include "tests/support/matchers.h"

namespace moeroute::test {
namespace {

constexpr int64_t kStride = int64_t{1} << 30;
constexpr int64_t kRows = 5;
constexpr int64_t kBytes = 2 * kRows * kStride;

// `memory` has kBytes. Row r peaks at expert 255 - r; with NaN, on CUDA's general path.
void ExpectEachRowsPeak(void* memory, Device device) {
  for (const double first : {0.0, std::nan("")}) {
    Tensor logits = Tensor::Matrix(DType::kBfloat16, kRows, 256, memory, device);
    logits.row_stride = kStride;
    for (int64_t row = 0; row < kRows; ++row) {
      Values values(256, 0);
      values[0] = first;
      values[255 - row] = 1;
      const Tensor to =
          Tensor::Matrix(DType::kBfloat16, 1, 256, logits.as<uint16_t>() + row * kStride, device);
      ASSERT_OK(kernels::Copy(RowOf(values, DType::kBfloat16), to, nullptr));
    }
    const Tensor ids =
        OrDie(Router::Local().Run(TopkSigmoid{.gating_output = logits, .topk = 1})).ids;
    EXPECT_EQ(ValuesOf(OrDie(kernels::Clone(ids, Device::Cpu(), nullptr))),
              (Values{255, 254, 253, 252, 251}));
  }
}

TEST(WideStride, OnTheCpu) {
  void* memory = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  ASSERT_NE(memory, MAP_FAILED);
  ExpectEachRowsPeak(memory, Device::Cpu());
  munmap(memory, kBytes);
}

TEST(WideStride, OnCuda) {
  SKIP_WITHOUT_GPUS(1);
  const absl::StatusOr<Tensor> memory =
      kernels::Allocate(Tensor::Matrix(DType::kBfloat16, kRows, kStride), kGpu);
  if (!memory.ok()) GTEST_SKIP() << "needs 10 GiB of GPU memory: " << memory.status();
  ExpectEachRowsPeak(memory->data, kGpu);
}

}  // namespace
}  // namespace moeroute::test
