// GPU memory by IPC handle and by VMM descriptor.
#include "kernels/engine/tensor_memory.h"
#include "memory/cuda_ipc.h"
#include "memory/cuda_vmm.h"
#include "memory/host.h"
#include "server/server.h"
#include "tests/service/raw_client.h"

namespace moeroute::test {
namespace {

constexpr int64_t kBytes = 2 << 20;

// Has the rows (1, 0) and (0, 1) at offsets 0 and 512.
Tensor TwoRowsApart() {
  Values values(kBytes / 4);
  values[0] = values[129] = 1;
  return OrDie(kernels::Clone(VectorOf(values), kGpu, nullptr));
}

std::string HandleOf(const Tensor& tensor) {
  return OrDie(memory::ExportIpc(OrDie(memory::FindIpcAllocation(tensor)), kGpu));
}

TEST(CudaBuffers, OneHandleServesSeveralOffsetsAndRegistrations) {
  SKIP_WITHOUT_GPUS(1);
  const Tensor memory = TwoRowsApart();
  const ServerProcess server("cuda:0");
  RawClient client(server.unix_address);
  const std::string uuid = client.UuidOnServer(kGpu);
  const uint64_t first = OrDie(client.RegisterIpc(HandleOf(memory), kBytes, uuid));
  const uint64_t second = OrDie(client.RegisterIpc(HandleOf(memory), kBytes, uuid));
  EXPECT_EQ(OrDie(client.Ids(client.Top1(first, 0, 1, 2))), Values{0});
  EXPECT_OK(client.Release(first));
  EXPECT_EQ(OrDie(client.Ids(client.Top1(second, 512, 1, 2))), Values{1});
  EXPECT_THAT(client.Ids(client.Top1(second, kBytes - 4, 1, 2)),
              FailsWith(absl::StatusCode::kOutOfRange, "gating_output must lie within its buffer"));
  EXPECT_OK(client.Release(second));
}

TEST(CudaBuffers, BadHandlesAreRefusedAndTheServerGoesOn) {
  SKIP_WITHOUT_GPUS(1);
  const Tensor memory = TwoRowsApart();
  const memory::Shareable vmm = OrDie(memory::CreateVmm(kBytes, kGpu));
  const ServerProcess server("cuda:0,cpu");
  RawClient client(server.unix_address);
  const std::string uuid = client.UuidOnServer(kGpu);
  const std::string handle = HandleOf(memory);
  EXPECT_THAT(client.RegisterIpc(handle, 2 * kBytes, uuid),
              IsInvalid("size_bytes must be at most the size of the allocation"));
  EXPECT_THAT(client.RegisterIpc("short", kBytes, uuid),
              IsInvalid("cuda_ipc_handle must have 64 bytes, got 5"));
  EXPECT_THAT(client.RegisterIpc(std::string(64, '\0'), kBytes, uuid),
              IsInvalid("cuda_ipc_handle must name live memory"));
  EXPECT_THAT(client.RegisterIpc(handle, kBytes, "CPU-0"),
              IsInvalid("device_uuid must name a GPU"));
  EXPECT_THAT(client.RegisterIpc(handle, kBytes, "GPU-0"),
              FailsWith(absl::StatusCode::kNotFound, "device_uuid must be one of"));
  EXPECT_THAT(client.Register(vmm.descriptor, 2 * kBytes, uuid), IsInvalid("size_bytes"));
  EXPECT_THAT(client.Register(OrDie(memory::CreateHost(kBytes)).descriptor, kBytes, uuid),
              IsInvalid("descriptor_id"));
  EXPECT_OK(client.Register(vmm.descriptor, kBytes, uuid));
  const uint64_t id = OrDie(client.RegisterIpc(handle, kBytes, uuid));
  EXPECT_EQ(OrDie(client.Ids(client.Top1(id, 512, 1, 2))), Values{1});
}

TEST(CudaBuffers, AnEmbeddedServerRefusesItsOwnHandlesSoTheClientStages) {
  SKIP_WITHOUT_GPUS(1);
  const TemporaryFolder folder;
  const std::string address = "unix:" + folder.path() + "/s";
  const auto server = OrDie(Server::Start({{address}, {"cuda:0"}}));
  const Tensor logits = OrDie(kernels::Clone(RowOf({0, 1}), kGpu, nullptr));
  RawClient client(address);
  EXPECT_THAT(client.RegisterIpc(HandleOf(logits), 8, client.UuidOnServer(kGpu)),
              IsInvalid("of another process"));
  const TopkSoftmax op = {.gating_output = logits, .topk = 1};
  for (const Tensor& ids :
       {OrDie(OrDie(Router::Connect(address)).Run(op)).ids, OrDie(server->Run(op)).ids}) {
    EXPECT_EQ(ids.device, kGpu);
    EXPECT_EQ(ValuesOf(OrDie(kernels::Clone(ids, Device::Cpu(), nullptr))), Values{1});
  }
}

}  // namespace
}  // namespace moeroute::test
