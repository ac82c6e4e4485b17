// The two kernels of a lane on a GPU. Each is one block.
#pragma once

#include <array>

#include "kernels/cuda/gpu.h"
#include "proto/mailbox.h"

namespace moeroute::client {

// In the GPU's own memory.
struct GpuLaneState {
  proto::ClientState protocol;
  int32_t falls_back = 0;  // Not 0 if the step's own kernels must run.
};

// All pointers are the GPU's.
struct Doorbell {
  GpuLaneState* state = nullptr;
  proto::Mailbox* mailbox = nullptr;
  const proto::Word* answer = nullptr;
  const char* slot = nullptr;
  char* inputs = nullptr;         // They start with the live row count.
  char* server_inputs = nullptr;  // Null if the server reads `inputs`.
  char* outputs = nullptr;
  volatile proto::StepCounts* counts = nullptr;  // For the host to read.
  uint64_t timeout_ns = 0;
  bool fall_back_to_no_rows = false;
};

// A matrix to copy to `offset` of the inputs.
struct InputCopy {
  const char* from = nullptr;
  int64_t stride_bytes = 0;
  int64_t offset = 0;
  int32_t row_bytes = 0;
};

struct Submission {
  uint32_t content;
  int32_t rows;
  const int32_t* live_rows;
  std::array<InputCopy, 3> copies;
};

cudaError_t LoadDoorbellKernels();
cudaError_t LaunchSubmit(const Doorbell& doorbell, const Submission& submission,
                         const kernels::Queue& queue);
// Never waits past the time-out. `output_bytes` is a multiple of 16.
cudaError_t LaunchWait(const Doorbell& doorbell, int64_t output_bytes, const kernels::Queue& queue);

}  // namespace moeroute::client
