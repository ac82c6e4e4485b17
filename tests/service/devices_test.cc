#include <spdlog/spdlog.h>

#include "kernels/engine/tensor_memory.h"
#include "memory/cuda_vmm.h"
#include "server/executor.h"
#include "server/server.h"
#include "tests/service/raw_client.h"
#include "tests/support/graph.h"

namespace moeroute::test {
namespace {

using enum absl::StatusCode;

absl::StatusOr<std::string> RanOn(RawClient& client, const std::string& asked_uuid) {
  v1::TopkSoftmaxRequest request = InlineTop1();
  request.mutable_call()->set_device_uuid(asked_uuid);
  ASSIGN_OR_RETURN(const auto response, client.Call(&Stub::TopkSoftmax, request));
  return response.device_uuid();
}

TEST(Devices, ACallRunsOnTheDeviceThatItNamesOrElseOnTheFirst) {
  const ServerProcess server("cpu:1,cpu:0");
  RawClient client(server.tcp_address);
  const auto listed = OrDie(client.Call(&Stub::ListDevices, v1::ListDevicesRequest()));
  ASSERT_EQ(listed.devices_size(), 2);
  EXPECT_EQ(listed.devices(0).name(), "cpu:1");
  for (const v1::Device& device : listed.devices())
    EXPECT_EQ(OrDie(RanOn(client, device.uuid())), device.uuid());
  EXPECT_EQ(OrDie(RanOn(client, "")), "CPU-1");
  const auto unknown = FailsWith(
      kNotFound,
      R"(call.device_uuid must be one of the server's devices (CPU-1, CPU-0), got "GPU-\n")");
  EXPECT_THAT(RanOn(client, "GPU-\n"), unknown);
  const Router router = OrDie(Router::Connect(server.unix_address, {.device_uuid = "GPU-\n"}));
  EXPECT_THAT(router.Run(TopkSoftmax{.gating_output = RowOf({0}), .topk = 1}), unknown);
}

TEST(Devices, AServerRefusesBadOptions) {
  EXPECT_THAT(Server::Start({{"127.0.0.1:0"}, {"cuda:99"}}), IsInvalid("devices must each be cpu"));
  EXPECT_THAT(Server::Start({{"127.0.0.1:0"}, {"cpu", "cpu:0"}}), IsInvalid("got cpu:0 twice"));
  EXPECT_THAT(Server::Start({{"nowhere"}, {"cpu"}}), IsInvalid("nowhere"));
  EXPECT_THAT(Server::Start({{"unix:/" + std::string(200, 'a')}, {"cpu"}}), IsInvalid("at most"));
}

TEST(Devices, AnEmbeddedServerTakesDirectCallsAndRpcs) {
  const auto server = OrDie(Server::Start({{"127.0.0.1:0"}, {"cpu"}}));
  const TopkSoftmax op = {.gating_output = RowOf({0, 1}), .topk = 1};
  EXPECT_EQ(ValuesOf(OrDie(server->Run(op)).ids), Values{1});
  EXPECT_EQ(ValuesOf(OrDie(OrDie(Router::Connect(server->addresses()[0])).Run(op)).ids), Values{1});
}

// As it does when its process exits without stopping it.
TEST(Devices, AnEmbeddedServerOutlivesSpdlogsRegistry) {
  const auto serve = [] {
    const TemporaryFolder folder;
    const auto server = OrDie(Server::Start({{"unix:" + folder.path() + "/s"}, {"cpu"}}));
    spdlog::shutdown();
    const TopkSoftmax op = {.gating_output = RowOf({0, 1}), .topk = 1};
    return ValuesOf(OrDie(OrDie(Router::Connect(server->addresses()[0])).Run(op)).ids);
  };
  EXPECT_EXIT(_exit(serve() == Values{1} ? 0 : 1), testing::ExitedWithCode(0), "");
}

TEST(Devices, AServersStreamHasTheHighestPriority) {
  SKIP_WITHOUT_GPUS(1);
  const auto executors = OrDie(server::Executors::Open({"cuda:0"}, false));
  int highest = 0;
  int priority = 0;
  CheckCuda(cudaDeviceGetStreamPriorityRange(nullptr, &highest));
  CheckCuda(cudaStreamGetPriority(executors.all()[0].stream.get(), &priority));
  EXPECT_EQ(priority, highest);
}

// Runs on each of this process's GPUs through a server that knows them by other numbers.
void ExpectGpusMatchedByUuid(int gpus) {
  std::string visible;
  for (int gpu = gpus - 1; gpu >= 0; --gpu)
    absl::StrAppend(&visible, OrDie(kernels::GpuUuid(Device::Cuda(gpu))), gpu > 0 ? "," : "");
  const ServerProcess server(gpus == 1 ? "cpu,cuda:0" : "cuda:0,cuda:1", "",
                             {"CUDA_VISIBLE_DEVICES=" + visible});
  RawClient client(server.unix_address);
  for (int ordinal = 0; ordinal < gpus; ++ordinal) {
    const Device gpu = Device::Cuda(ordinal);
    const std::string uuid = OrDie(kernels::GpuUuid(gpu));
    EXPECT_EQ(OrDie(RanOn(client, uuid)), uuid);
    const memory::Shareable block = OrDie(memory::CreateVmm(8, gpu));
    ASSERT_OK(kernels::Copy(RowOf({0, 1}),
                            Tensor::Matrix(DType::kFloat32, 1, 2, block.region.data.get(), gpu),
                            nullptr));
    ASSERT_OK(kernels::Synchronize(gpu, nullptr));
    const auto request =
        client.Top1(OrDie(client.Register(block.descriptor, block.region.size, uuid)), 0, 1, 2);
    EXPECT_EQ(OrDie(client.Call(&Stub::TopkSoftmax, request)).device_uuid(), uuid);
    EXPECT_EQ(OrDie(client.Ids(request)), Values{1});
  }
}

TEST(Devices, ACallRunsOnTheGpuThatHoldsItsTensors) {
  SKIP_WITHOUT_GPUS(1);
  ExpectGpusMatchedByUuid(1);
}

TEST(Devices, TwoGpusAreMatchedByUuidRatherThanByNumber) {
  SKIP_WITHOUT_GPUS(2);
  ExpectGpusMatchedByUuid(2);
  EXPECT_THAT(Router::Local().Run(
                  TopkSoftmax{OrDie(kernels::Clone(RowOf({0}), kGpu, nullptr)),
                              OrDie(kernels::Clone(VectorOf({0}), Device::Cuda(1), nullptr)),
                              {},
                              {},
                              1}),
              IsInvalid("bias must be on the same GPU as gating_output (cuda:0), got cuda:1"));
}

}  // namespace
}  // namespace moeroute::test
