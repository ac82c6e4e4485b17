#include <bit>

#include "client/lane/doorbell.h"
#include "client/lane/end.h"
#include "kernels/cuda/runtime.h"
#include "kernels/engine/tensor_memory.h"
#include "memory/host.h"

namespace moeroute::client {
namespace {

using kernels::CudaStatus;

class GpuEnd : public LaneEnd {
 public:
  explicit GpuEnd(Device gpu) : gpu_(gpu) {}

  // With its GPU current.
  absl::Status Open(const LaneMemory& memory, const LaneOptions& options,
                    proto::LaneLayout& layout) {
    ASSIGN_OR_RETURN(info_, kernels::InfoOf(gpu_));
    RETURN_IF_ERROR(CudaStatus(LoadDoorbellKernels(), "loading the kernels"));
    for (const auto& plan : layout.plans()) RETURN_IF_ERROR(plan->LoadOnto(gpu_));

    ASSIGN_OR_RETURN(counts_, memory::CreateHost(sizeof(proto::StepCounts)));
    ASSIGN_OR_RETURN(char* const counts, AddressOnGpu(counts_.region));
    ASSIGN_OR_RETURN(char* const mailbox, AddressOnGpu(memory.mailbox.region));
    ASSIGN_OR_RETURN(char* const data, AddressOnGpu(memory.data.region));

    // The state, the outputs and, unless the shared ones are on this GPU, the inputs.
    constexpr int64_t kRow = 256;
    const bool own_inputs = !memory.data.region.device.is_cuda();
    const int64_t rows =
        1 + (layout.output_bytes() + (own_inputs ? layout.input_bytes() : 0)) / kRow;
    ASSIGN_OR_RETURN(own_, kernels::Allocate(Tensor::Matrix(DType::kUint8, rows, kRow), gpu_));
    const GpuLaneState state;
    RETURN_IF_ERROR(kernels::WriteBytes(&state, sizeof(state), own_.data, gpu_));

    char* const outputs = own_.as<char>() + kRow;
    char* const shared_inputs = data + proto::LaneLayout::kInputsOffset;
    doorbell_ = {.state = own_.as<GpuLaneState>(),
                 .mailbox = reinterpret_cast<proto::Mailbox*>(mailbox),
                 .answer = reinterpret_cast<const proto::Word*>(data),
                 .slot = data + layout.outputs_offset(),
                 .inputs = own_inputs ? outputs + layout.output_bytes() : shared_inputs,
                 .server_inputs = own_inputs ? shared_inputs : nullptr,
                 .outputs = outputs,
                 .counts = reinterpret_cast<proto::StepCounts*>(counts),
                 .timeout_ns = static_cast<uint64_t>(absl::ToInt64Nanoseconds(options.timeout)),
                 .fall_back_to_no_rows = options.on_timeout == OnTimeout::kInvalid};
    layout.Place(doorbell_.inputs, outputs, gpu_,
                 std::make_shared<std::array<std::shared_ptr<void>, 2>>(
                     std::array{memory.data.region.data, own_.owner}));
    return absl::OkStatus();
  }

  ~GpuEnd() override {
    // Its kernels may still be queued, and use the memory that is about to be unpinned.
    const kernels::DeviceScope scope(gpu_);
    if (used_) cudaDeviceSynchronize();
    for (const std::shared_ptr<void>& memory : pinned_) cudaHostUnregister(memory.get());
  }

  absl::Status Submit(proto::Step step, const proto::Frame& frame, const Route& inputs,
                      Stream stream) override {
    const auto copy = [&](Tensor Route::* member) -> InputCopy {
      const Tensor& from = inputs.*member;
      if (!from.given()) return {};
      return {from.as<char>(), from.stride() * SizeOf(from.dtype),
              (frame.call.*member).as<char>() - doorbell_.inputs,
              static_cast<int32_t>(from.columns() * SizeOf(from.dtype))};
    };
    const Submission submission = {
        std::bit_cast<uint32_t>(step),
        static_cast<int32_t>(step.rows),
        inputs.live_rows.as<int32_t>(),
        {copy(&Route::logits), copy(&Route::is_padding), copy(&Route::input_ids)}};
    used_ = true;
    return kernels::OnDevice(gpu_, [&] {
      return CudaStatus(LaunchSubmit(doorbell_, submission, {info_, stream}), "submitting");
    });
  }

  absl::Status Wait(const proto::Frame& frame, Stream stream) override {
    RETURN_IF_ERROR(kernels::OnDevice(gpu_, [&] {
      return CudaStatus(LaunchWait(doorbell_, frame.output_bytes, {info_, stream}), "waiting");
    }));
    return frame.Run(stream, &doorbell_.state->falls_back);
  }

  proto::StepCounts counts() const override {
    const auto* counts = static_cast<const volatile proto::StepCounts*>(counts_.region.data.get());
    return {counts->served, counts->fallbacks, counts->refused};
  }

 private:
  // Pins host memory.
  absl::StatusOr<char*> AddressOnGpu(const memory::Region& region) {
    void* address = region.data.get();
    if (region.device.is_cuda()) return static_cast<char*>(address);
    constexpr std::string_view kPinning = "pinning the lane's memory";
    RETURN_IF_ERROR(
        CudaStatus(cudaHostRegister(address, region.size, cudaHostRegisterMapped), kPinning));
    pinned_.push_back(region.data);
    RETURN_IF_ERROR(CudaStatus(cudaHostGetDevicePointer(&address, address, 0), kPinning));
    return static_cast<char*>(address);
  }

  Device gpu_;
  kernels::GpuInfo info_;
  memory::Shareable counts_;
  std::vector<std::shared_ptr<void>> pinned_;
  Tensor own_;
  Doorbell doorbell_;
  bool used_ = false;
};

}  // namespace

absl::StatusOr<std::unique_ptr<LaneEnd>> LaneEnd::OnGpu(const LaneMemory& memory,
                                                        const LaneOptions& options,
                                                        proto::LaneLayout& layout) {
  auto end = std::make_unique<GpuEnd>(options.device);
  RETURN_IF_ERROR(
      kernels::OnDevice(options.device, [&] { return end->Open(memory, options, layout); }));
  return end;
}

}  // namespace moeroute::client
