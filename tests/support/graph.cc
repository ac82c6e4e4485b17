#include "tests/support/graph.h"

#include <absl/log/check.h>

namespace moeroute::test {

void CheckCuda(cudaError_t error) { CHECK_OK(kernels::CudaStatus(error, "a CUDA call")); }

Graph::Graph(Stream stream, absl::FunctionRef<void()> body) : stream_(stream) {
  cudaGraph_t graph = nullptr;
  CheckCuda(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  body();
  CheckCuda(cudaStreamEndCapture(stream, &graph));
  CheckCuda(cudaGraphGetNodes(graph, nullptr, &nodes_));
  CheckCuda(cudaGraphInstantiate(&executable_, graph));
  CheckCuda(cudaGraphDestroy(graph));
}

Graph::~Graph() { cudaGraphExecDestroy(executable_); }

void Graph::Launch() const { CheckCuda(cudaGraphLaunch(executable_, stream_)); }

void Graph::Replay() const {
  Launch();
  CheckCuda(cudaStreamSynchronize(stream_));
}

}  // namespace moeroute::test
