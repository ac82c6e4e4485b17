#pragma once

#include <absl/functional/function_ref.h>

#include "kernels/cuda/runtime.h"

namespace moeroute::test {

// What `body` queues on `stream`, captured in CUDA's strictest mode. A failure ends the program.
class Graph {
 public:
  Graph(Stream stream, absl::FunctionRef<void()> body);
  Graph(const Graph&) = delete;
  ~Graph();

  void Launch() const;
  // Launches it, and waits.
  void Replay() const;
  size_t nodes() const { return nodes_; }

 private:
  Stream stream_;
  cudaGraphExec_t executable_ = nullptr;
  size_t nodes_ = 0;
};

void CheckCuda(cudaError_t error);

}  // namespace moeroute::test
