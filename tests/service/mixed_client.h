#pragma once

#include "client/lane.h"
#include "tests/support/calls.h"

namespace moeroute::test {

// Makes seeded calls of every operator and in every way, and checks each against a local one.
class MixedClient {
 public:
  // With a GPU as `device`, some calls have their tensors there.
  MixedClient(std::string unix_address, std::string tcp_address, Device device, uint64_t seed);

  // Says what went wrong, if anything.
  std::string Call();

 private:
  struct Case {
    Operator call;
    Operator expected;
  };

  void Connect();
  std::string RunRoute(bool by_lane);

  std::string unix_address_;
  std::string tcp_address_;
  Device device_;
  Random random_;
  std::vector<Case> cases_;
  Route prototype_;
  Tensor logits_;
  std::shared_ptr<CUstream_st> stream_;
  Router by_socket_ = Router::Local();
  Router by_tcp_ = Router::Local();
  std::optional<Plan<Route>> plan_;
  std::optional<Lane> lane_;
};

}  // namespace moeroute::test
