#include "lane/client/stream_order.h"

namespace moeroute::lane {
namespace {

absl::Status Ordering(cudaError_t error) {
  return kernels::CudaStatus(error, "ordering a lane's calls");
}

}  // namespace

absl::StatusOr<StreamOrder> StreamOrder::Create() {
  StreamOrder order;
  for (LastCall* last : {&order.eager_, &order.captured_}) {
    cudaEvent_t event = nullptr;
    RETURN_IF_ERROR(Ordering(cudaEventCreateWithFlags(&event, cudaEventDisableTiming)));
    last->done = {event, cudaEventDestroy};
  }
  return order;
}

absl::Status StreamOrder::Queue(Stream stream, absl::FunctionRef<absl::Status()> call) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  unsigned long long capture = 0;
  RETURN_IF_ERROR(Ordering(cudaStreamGetCaptureInfo(stream, &status, &capture)));
  if (status != cudaStreamCaptureStatusActive) capture = 0;
  LastCall& last = status == cudaStreamCaptureStatusActive ? captured_ : eager_;
  const bool follows = last.made && last.capture == capture;
  if (follows && (last.stream != stream || stream == cudaStreamPerThread)) {
    RETURN_IF_ERROR(Ordering(cudaStreamWaitEvent(stream, last.done.get())));
  }
  // Even after a failure, some of its kernels may be queued.
  absl::Status queued = call();
  queued.Update(Ordering(cudaEventRecord(last.done.get(), stream)));
  last = {last.done, stream, capture, true};
  return queued;
}

absl::Status StreamOrder::Drain() const {
  return Ordering(cudaEventSynchronize(eager_.done.get()));
}

}  // namespace moeroute::lane
