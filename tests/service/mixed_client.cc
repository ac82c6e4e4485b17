#include "tests/service/mixed_client.h"

#include "client/shared_memory.h"
#include "kernels/cuda/runtime.h"
#include "kernels/engine/tensor_memory.h"
#include "tests/conformance/generator.h"
#include "tests/support/process.h"

namespace moeroute::test {
namespace {

constexpr int64_t kMostBytesACall = 64 << 10;
constexpr int kRows = 8;

int64_t BytesOf(Operator& op) {
  int64_t bytes = 0;
  for (const kernels::Field& field : kernels::FieldsOf(op).GivenTensors())
    bytes += field.tensor().span_bytes();
  return bytes;
}

// A server that is short of something refuses, and is asked again.
template <class Ask>
auto UntilTaken(Ask ask) {
  decltype(ask()) result;
  Eventually([&] { return !absl::IsResourceExhausted((result = ask()).status()); });
  return result;
}

Tensor Shared(const kernels::Field& field) {
  Tensor copy = OrDie(AllocateShared(kernels::DenseAt(field.tensor(), nullptr, Device::Cpu())));
  CHECK_OK(kernels::Copy(field.tensor(), copy, nullptr));
  return copy;
}

}  // namespace

MixedClient::MixedClient(std::string unix_address, std::string tcp_address, Device device,
                         uint64_t seed)
    : unix_address_(std::move(unix_address)),
      tcp_address_(std::move(tcp_address)),
      device_(device),
      random_(seed),
      prototype_(RouteFor(Models()[seed % Models().size()], kRows, DType::kBfloat16, random_)),
      logits_(OrDie(kernels::Clone(prototype_.logits, device, nullptr))),
      stream_(OrDie(kernels::NewStream(device))) {
  prototype_.block_size = 4;
  Generator generator(seed);
  while (cases_.size() < std::variant_size_v<Operator>) {
    Operator call = generator.Call(cases_.size());
    Operator expected = call;
    CHECK_OK(RunOn(Router::Local(), expected));
    if (BytesOf(expected) > kMostBytesACall) continue;
    if (random_() % 3 == 0)
      call = device.is_cuda() ? CopiedTo(device, call) : WithTensors(call, Shared);
    cases_.push_back({std::move(call), std::move(expected)});
  }
  Connect();
}

void MixedClient::Connect() {
  by_socket_ = OrDie(UntilTaken([&] { return Router::Connect(unix_address_); }));
  by_tcp_ = OrDie(UntilTaken([&] { return Router::Connect(tcp_address_); }));
  plan_ = OrDie(UntilTaken([&] { return by_socket_.MakePlan(prototype_); }));
  lane_ = OrDie(UntilTaken(
      [&] { return Lane::Open(by_socket_, {*plan_}, {kRows, device_, absl::Seconds(1)}); }));
}

std::string MixedClient::RunRoute(bool by_lane) {
  Route call = prototype_;
  call.logits = NormalMatrix(random_, static_cast<int64_t>(random_() % (kRows + 1)),
                             logits_.columns(), logits_.dtype);
  Route inputs = {.logits = logits_};
  inputs.logits.shape[0] = call.logits.rows();
  CHECK_OK(kernels::Copy(call.logits, inputs.logits, stream_.get()));
  const auto outputs = UntilTaken([&] {
    return by_lane ? lane_->Run(*plan_, inputs, stream_.get())
                   : plan_->Run({.logits = call.logits});
  });
  if (!outputs.ok()) return outputs.status().ToString();
  CHECK_OK(kernels::Synchronize(device_, stream_.get()));
  return FirstDifference(Route{.out = *outputs}, Route{.out = OrDie(Router::Local().Run(call))});
}

std::string MixedClient::Call() {
  if (random_() % 2000 == 0) Connect();
  if (prototype_.bias.given() && random_() % 100 == 0) {
    prototype_.bias = NormalVector(random_, prototype_.bias.rows(), 0.1);
    CHECK_OK(plan_->Update({.bias = prototype_.bias}, stream_.get()));
  }
  const uint64_t way = random_() % 5;
  if (way >= 3) return RunRoute(way == 4);
  const Case& chosen = cases_[random_() % cases_.size()];
  const auto difference = UntilTaken([&]() -> absl::StatusOr<std::string> {
    Operator call = chosen.call;
    RETURN_IF_ERROR(RunOn(way == 0 ? by_tcp_ : by_socket_, call));
    return FirstDifference(call, chosen.expected);
  });
  return difference.value_or(difference.status().ToString());
}

}  // namespace moeroute::test
