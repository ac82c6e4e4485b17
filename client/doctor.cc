#include "client/doctor.h"

#include <absl/time/clock.h>

#include <algorithm>

#include "client/lane.h"
#include "kernels/cuda/runtime.h"
#include "kernels/engine/backend.h"
#include "kernels/engine/tensor_memory.h"
#include "memory/cuda_ipc.h"
#include "memory/cuda_vmm.h"
#include "memory/host.h"
#include "transport/link.h"

namespace moeroute::client {
namespace {

using Detail = absl::StatusOr<std::string>;

constexpr absl::Duration kTimeout = absl::Seconds(3);
constexpr int kRoundTrips = 200;

Finding Judge(std::string name, const Detail& detail, const char* otherwise, std::string cure) {
  if (detail.ok()) return {std::move(name), "ok", *detail};
  return {std::move(name), otherwise, std::string(detail.status().message()), std::move(cure)};
}

Detail CountGpus() {
  int count = 0;
  RETURN_IF_ERROR(kernels::CudaStatus(cudaGetDeviceCount(&count), "looking for GPUs"));
  return absl::StrCat(count, " found");
}

Detail DescribeGpu(Device gpu) {
  RETURN_IF_ERROR(kernels::Backend::For(gpu).status());
  cudaDeviceProp properties = {};
  RETURN_IF_ERROR(kernels::CudaStatus(cudaGetDeviceProperties(&properties, gpu.cuda_ordinal),
                                      "describing a GPU"));
  ASSIGN_OR_RETURN(const std::string uuid, kernels::GpuUuid(gpu));
  return absl::StrCat(properties.name, ", sm_", properties.major, properties.minor, ", ", uuid);
}

Detail PeersOf(int gpu) {
  std::string unreached;
  for (int other = 0; other < kernels::GpuCount(); ++other) {
    int reaches = 0;
    if (other == gpu ||
        (cudaDeviceCanAccessPeer(&reaches, gpu, other) == cudaSuccess && reaches != 0))
      continue;
    absl::StrAppend(&unreached, " ", Device::Cuda(other).ToString());
  }
  if (!unreached.empty()) return absl::UnavailableError("does not reach" + unreached);
  return kernels::GpuCount() > 1 ? "reaches every other GPU" : "there is no other GPU";
}

Detail ShareByDescriptor(transport::Link& link, Device device) {
  const std::string uuid = device.is_cuda() ? kernels::GpuUuid(device).value_or("") : "";
  ASSIGN_OR_RETURN(const memory::Shareable shared,
                   device.is_cuda() ? memory::CreateVmm(1, device) : memory::CreateHost(1));
  RETURN_IF_ERROR(link.Register(shared.descriptor, shared.region.size, uuid).status());
  return "the server mapped it";
}

// In a session of its own, which ends before the memory is freed.
Detail ShareByIpc(const transport::Address& address, Device gpu) {
  ASSIGN_OR_RETURN(const Tensor tensor, kernels::Allocate(Tensor::Vector(DType::kUint8, 1), gpu));
  ASSIGN_OR_RETURN(const memory::CudaAllocation allocation, memory::FindIpcAllocation(tensor));
  ASSIGN_OR_RETURN(const std::string handle, memory::ExportIpc(allocation, gpu));
  transport::Link link(address, kTimeout);
  RETURN_IF_ERROR(link.Open());
  const absl::Status status =
      link.RegisterIpc(handle, 1, kernels::GpuUuid(gpu).value_or("")).status();
  link.HangUp(kTimeout);
  RETURN_IF_ERROR(status);
  return "the server mapped it";
}

// One token of 256 experts, whose best is 7, by RPC or through a lane.
Detail RoundTrip(const std::string& address, Device device, bool by_lane) {
  std::array<float, 256> logits = {};
  logits[7] = 1;
  Route call = {.config = {256, 8},
                .logits = Tensor::Matrix(DType::kFloat32, 1, 256, logits.data()),
                .block_size = 64,
                .layer = Route::kUncounted};
  ASSIGN_OR_RETURN(const auto stream, kernels::NewStream(device));
  ASSIGN_OR_RETURN(call.logits, kernels::Clone(call.logits, device, stream.get()));
  ASSIGN_OR_RETURN(const Router router, Router::Connect(address, {kTimeout}));
  ASSIGN_OR_RETURN(const Plan<Route> plan, router.MakePlan(call));
  std::optional<Lane> lane;
  if (by_lane) {
    ASSIGN_OR_RETURN(lane, Lane::Open(router, {plan}, {1, device, absl::Milliseconds(100)}));
  }
  std::vector<absl::Duration> times;
  Route::Outputs outputs;
  for (const absl::Time first = absl::Now();
       times.size() < kRoundTrips && absl::Now() - first < kTimeout;) {
    const absl::Time start = absl::Now();
    ASSIGN_OR_RETURN(
        outputs, lane ? lane->Run(plan, {.logits = call.logits}, stream.get()) : plan.Run(call));
    RETURN_IF_ERROR(kernels::Synchronize(device, stream.get()));
    times.push_back(absl::Now() - start);
  }
  ASSIGN_OR_RETURN(const Tensor ids, kernels::Clone(outputs.ids, Device::Cpu(), stream.get()));
  if (*ids.as<int32_t>() != 7) return absl::InternalError("the answer was wrong");
  std::ranges::sort(times);
  std::string detail =
      absl::StrFormat("%.1f us", absl::ToDoubleMicroseconds(times[times.size() / 2]));
  if (!lane) return detail;
  const LaneStats stats = lane->stats();
  if (stats.served < stats.fallbacks) return absl::UnavailableError("most steps timed out");
  return absl::StrCat(detail, device.is_cuda() ? " with launch and synchronisation" : "",
                      ", served on ", stats.server_device, stats.why_cpu.empty() ? "" : ": ",
                      stats.why_cpu);
}

}  // namespace

std::vector<Finding> ExamineNode() {
  std::vector<Finding> findings = {Judge(
      "GPUs", CountGpus(), "limited",
      "Everything runs on the CPU. For a GPU, install an NVIDIA driver for CUDA 12 or later, check "
      "CUDA_VISIBLE_DEVICES, and give a container its GPUs.")};
  for (int ordinal = 0; ordinal < kernels::GpuCount(); ++ordinal) {
    const std::string name = Device::Cuda(ordinal).ToString();
    findings.push_back(Judge(name, DescribeGpu(Device::Cuda(ordinal)), "failed",
                             "It must be sm_80 or later, with free memory and not in exclusive "
                             "use. Leave it out of --devices."));
    findings.push_back(Judge(name + " peer access", PeersOf(ordinal), "limited",
                             "Lanes between those GPUs use pinned memory. Pair GPUs that NVLink "
                             "joins: see nvidia-smi topo -m."));
  }
  if (kernels::GpuCount() == 0) return findings;
  findings.push_back(
      Judge("MPS", kernels::UnderMps() ? Detail("in use") : absl::UnavailableError("not in use"),
            "limited",
            "A server that shares a GPU with its client serves that lane on the CPU. Embed the "
            "server, or start "
            "nvidia-cuda-mps-control -d and give both the same CUDA_MPS_PIPE_DIRECTORY."));
  return findings;
}

std::vector<Finding> ExamineServer(const std::string& address) {
  const absl::StatusOr<transport::Address> parsed = transport::Address::Parse(address);
  std::optional<transport::Link> link;
  const absl::Status opened =
      parsed.ok() ? link.emplace(*parsed, kTimeout).Open() : parsed.status();
  std::vector<Finding> findings = {
      Judge("server", opened.ok() ? Detail("answers at " + parsed->ToString()) : opened, "failed",
            "Start it with that address in --listen. Mount the socket's whole folder, and add this "
            "user to --allow_uids.")};
  if (!opened.ok()) return findings;
  findings.push_back(Judge("RPC round trip", RoundTrip(address, Device::Cpu(), false), "failed",
                           "Read the server's log."));
  if (!parsed->is_unix()) return findings;
  const char* const lane_cure = "Give the server a free core, and use one release on both sides.";
  findings.push_back(
      Judge("host memory (memfd)", ShareByDescriptor(*link, Device::Cpu()), "failed",
            "Allow memfd_create in the seccomp profile, and raise the limit on open files."));
  findings.push_back(
      Judge("cpu lane round trip", RoundTrip(address, Device::Cpu(), true), "failed", lane_cure));
  for (int ordinal = 0; ordinal < kernels::GpuCount(); ++ordinal) {
    const Device gpu = Device::Cuda(ordinal);
    findings.push_back(Judge(gpu.ToString() + " memory (VMM)", ShareByDescriptor(*link, gpu),
                             "limited",
                             "Its tensors are copied through the host. Give the server this GPU."));
    findings.push_back(Judge(gpu.ToString() + " memory (IPC handle)", ShareByIpc(*parsed, gpu),
                             "limited",
                             "RPCs copy its tensors once; lanes do not need it. Give the server "
                             "this GPU and this PID namespace."));
    findings.push_back(Judge(gpu.ToString() + " lane round trip", RoundTrip(address, gpu, true),
                             "failed", lane_cure));
  }
  return findings;
}

}  // namespace moeroute::client
