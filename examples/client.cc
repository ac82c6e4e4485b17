// Routes two tokens through the server at the given address, or else in this process.
#include <array>
#include <iostream>

#include "client/router.h"

int main(int argc, char** argv) {
  using moeroute::Router;
  const absl::StatusOr<Router> router = argc > 1 ? Router::Connect(argv[1]) : Router::Local();
  if (!router.ok()) {
    std::cerr << router.status() << '\n';
    return 1;
  }

  const std::array<float, 8> logits = {1, 3, 2, 0, 4, 0, 1, 2};
  const auto routes = router->Run(moeroute::Route{
      .config = {.num_experts = 4, .topk = 2, .renormalize = true},
      .logits = moeroute::Tensor::Matrix(moeroute::DType::kFloat32, 2, 4, logits.data()),
      .block_size = 2});
  if (!routes.ok()) {
    std::cerr << routes.status() << '\n';
    return 1;
  }
  for (int route = 0; route < routes->ids.size(); ++route) {
    std::cout << "token " << route / 2 << ": expert " << routes->ids.as<int32_t>()[route]
              << ", weight " << routes->weights.as<float>()[route] << '\n';
  }
}
