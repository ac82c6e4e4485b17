#include "lane/client/endpoint.h"

#include <absl/strings/str_join.h>

#include <bit>

#include "kernels/engine/tensor_memory.h"
#include "kernels/interruption.h"
#include "memory/host.h"
#include "memory/pinned.h"
#include "transport/deadline.h"

namespace moeroute::lane {

namespace {

[[maybe_unused]] const auto kOnCtrlC = Timer::interrupted = kernels::Interruption::Wanted;

absl::Status Describe(Failures::Cause cause, int64_t step) {
  const std::string name = absl::StrFormat("step %d, layer %d", step, cause.layer);
  std::vector<int> numbers;
  for (uint32_t rest = cause.sources; rest != 0; rest &= rest - 1)
    numbers.push_back(std::countr_zero(rest));
  const std::string sources =
      absl::StrCat(numbers.size() > 1 ? "sources " : "source ", absl::StrJoin(numbers, ", "));
  switch (cause.failure) {
    case Failure::kSourceIsLate:
      return absl::DeadlineExceededError(
          absl::StrCat(name, " lacks ", sources, ", which sent no rows in time"));
    case Failure::kSourceMismatches:
      return absl::DeadlineExceededError(
          absl::StrCat(name, " lacks ", sources,
                       ", which sent another row count or other inputs than the step takes"));
    case Failure::kNoReply:
      return absl::DeadlineExceededError(name +
                                         " has no reply: the lane's owner was late, had no routes, "
                                         "or went on without this source");
    case Failure::kOwnerHasGone:
      return absl::UnavailableError(name +
                                    " has no reply: the lane's owner has closed it, or died");
    case Failure::kSkippedReceive:
      return absl::FailedPreconditionError(
          name +
          " was submitted before an earlier step was received, and only its own reply is kept: "
          "receive each step before the next, or pass `latest` to mean this one");
    case Failure::kSkippedReply:
      return absl::FailedPreconditionError(
          name +
          " was waited for before an earlier step had its reply, which can no longer be sent: "
          "reply before the next wait, or pass `latest` to mean this step");
    default: return absl::FailedPreconditionError("a graph has replayed a wait without its submit");
  }
}

}  // namespace

absl::StatusOr<std::unique_ptr<Endpoint>> Endpoint::Open(Device device) {
  std::unique_ptr<Endpoint> endpoint(new Endpoint(device));
  ASSIGN_OR_RETURN(const memory::Shareable failures, memory::CreateHost(sizeof(Failures)));
  endpoint->failures_ = failures.region.as<Failures>();
  ASSIGN_OR_RETURN(endpoint->failures_on_device_, endpoint->AddressOf<Failures>(failures.region));
  if (!device.is_cuda()) return endpoint;
  RETURN_IF_ERROR(kernels::OnDevice(device, [&]() -> absl::Status {
    AwaitFrees();
    ASSIGN_OR_RETURN(endpoint->gpu_, kernels::InfoOf(device));
    for (const cudaError_t error : {LoadCallKernels(), LoadSmallStepKernel(endpoint->gpu_)})
      RETURN_IF_ERROR(kernels::CudaStatus(error, "loading the kernels"));
    ASSIGN_OR_RETURN(endpoint->order_, StreamOrder::Create());
    endpoint->held_ = memory::ClientsReaper().Adopt(endpoint->kept_);
    return absl::OkStatus();
  }));
  return endpoint;
}

Endpoint::~Endpoint() {
  kept_ = nullptr;  // So that held_ is the last.
  const kernels::DeviceScope scope(device_);
  if (order_) order_->Drain().IgnoreError();
  order_.reset();
}

absl::StatusOr<memory::Region> Endpoint::Reach(const memory::Region& region) {
  ASSIGN_OR_RETURN(memory::Region seen, memory::SeenFrom(device_, region));
  Keep(seen.data);
  return seen;
}

absl::StatusOr<memory::Region> Endpoint::Allocate(int64_t bytes, bool zeros) {
  constexpr int64_t kRow = 256;
  const Tensor shape = Tensor::Matrix(DType::kUint8, bytes / kRow + 1, kRow);
  ASSIGN_OR_RETURN(const Tensor tensor, kernels::Allocate(shape, device_));
  memory::Region region = {tensor.owner, static_cast<uint64_t>(bytes), device_};
  if (!device_.is_cuda()) {
    std::memset(tensor.data, 0, bytes);
    return region;
  }
  region.data = memory::ClientsReaper().Adopt(region.data);
  Keep(region.data);
  if (!zeros) return region;
  ASSIGN_OR_RETURN(const std::shared_ptr<CUstream_st> stream, kernels::NewStream(device_));
  RETURN_IF_ERROR(kernels::OnDevice(device_, [&] {
    return kernels::CudaStatus(cudaMemsetAsync(tensor.data, 0, bytes, stream.get()),
                               "clearing GPU memory");
  }));
  RETURN_IF_ERROR(kernels::Synchronize(device_, stream.get()));
  return region;
}

absl::StatusOr<std::shared_ptr<void>> Endpoint::Scratch(size_t bytes) {
  if (bytes > scratch_.size) {
    // Graphs may still use the smaller ones.
    ASSIGN_OR_RETURN(scratch_,
                     Allocate(static_cast<int64_t>(std::bit_ceil(bytes)), /*zeros=*/false));
  }
  return scratch_.data;
}

absl::Status Endpoint::InOrder(Stream stream, absl::FunctionRef<absl::Status()> calls) {
  if (!order_) return calls();
  return kernels::OnDevice(device_, [&] { return order_->Queue(stream, calls); });
}

absl::Status Endpoint::TakeFailures(Stream stream) {
  const uint64_t count = failures_->count.Load();
  if (count == failures_taken_ || !kernels::RefuseCapture(device_, stream, "").ok())
    return absl::OkStatus();
  const uint64_t fresh = count - std::exchange(failures_taken_, count);
  return Prefixed(fresh > 1 ? absl::StrCat(fresh, " calls have failed. The last: ") : "",
                  Describe(failures_->last_cause.Load(), failures_->last_step.Load()));
}

absl::Status Endpoint::Check(Stream stream) {
  RETURN_IF_ERROR(kernels::RefuseCapture(device_, stream, "checking a lane"));
  RETURN_IF_ERROR(Drain(stream));
  return TakeFailures(stream);
}

absl::Status Endpoint::Drain(Stream stream) const {
  if (!order_) return absl::OkStatus();
  RETURN_IF_ERROR(kernels::Synchronize(device_, stream));
  return kernels::OnDevice(device_, [&] { return order_->Drain(); });
}

}  // namespace moeroute::lane
