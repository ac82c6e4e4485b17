#include "tests/conformance/ways.h"

#include <hwy/highway.h>
#include <hwy/targets.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>

#include "client/shared_memory.h"
#include "kernels/engine/tensor_memory.h"
#include "tests/support/process.h"

namespace moeroute::test {
namespace {

using kernels::Field;
using kernels::Role;

constexpr char kPoison = 0x7F;
constexpr int64_t kGuardBytes = 64;

std::vector<Way> AllWays() {
  using enum Way::Memory;
  const Device cpu;
  std::vector<Way> ways = {{"CpuServerInline", cpu, kPlain, "cpu", true},
                           {"CpuServerStaged", cpu, kPlain, "cpu"},
                           {"CpuServerSharedMemory", cpu, kShared, "cpu"},
                           {"CpuServerCudaTensors", kGpu, kPlain, "cpu"},
                           {"LocalCuda", kGpu},
                           {.name = "LocalCudaOnHostTensors", .call_device = kGpu},
                           {"GpuServerInline", kGpu, kPlain, "cuda:0", true},
                           {"GpuServerSharedMemory", cpu, kShared, "cuda:0"},
                           {"GpuServerIpc", kGpu, kPlain, "cuda:0"},
                           {"GpuServerVmm", kGpu, kShared, "cuda:0"},
                           {"GpuServerStaged", kGpu, kWithoutOwner, "cuda:0"}};
  for (const int64_t target : InstructionSets()) {
    ways.push_back(
        {.name = absl::StrCat("LocalCpu", hwy::TargetName(target)), .instruction_set = target});
  }
  return ways;
}

const ServerProcess& ServerOn(const std::string& devices) {
  static std::map<std::string, ServerProcess> servers;
  return servers.try_emplace(devices, devices).first->second;
}

Tensor Bytes(const Tensor& tensor, int64_t extra = 0) {
  return Tensor::Vector(DType::kUint8, tensor.span_bytes() + extra, tensor.data, tensor.device);
}

std::string Download(const Tensor& bytes) {
  const Tensor copy = OrDie(kernels::Clone(bytes, Device::Cpu(), nullptr));
  return bytes.size() == 0 ? "" : std::string(copy.as<char>(), copy.size());
}

void Upload(const Tensor& from, const Tensor& to) {
  CHECK_OK(kernels::Copy(from, to, nullptr));
  CHECK_OK(kernels::Synchronize(to.device, nullptr));
}

// Room that ends where an unreadable page begins, so that a read past its end is a crash.
Tensor BeforeGuardPage(Tensor tensor) {
  const size_t page = getpagesize();
  const size_t readable = (tensor.span_bytes() + page - 1) / page * page;
  void* const start = mmap(nullptr, readable + page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  PCHECK(start != MAP_FAILED && mprotect(start, readable, PROT_READ | PROT_WRITE) == 0);
  tensor.data = static_cast<char*>(start) + readable - tensor.span_bytes();
  tensor.owner = std::shared_ptr<void>(start, [=](void* at) { munmap(at, readable + page); });
  return tensor;
}

bool Close(double actual, double expected) {
  return actual == expected || (std::isnan(actual) && std::isnan(expected)) ||
         std::abs(actual - expected) <= 1e-6 + 1e-6 * std::abs(expected);
}

}  // namespace

std::vector<int64_t> InstructionSets() { return hwy::SupportedAndGeneratedTargets(); }

testing::Matcher<Values> Near(const Values& expected) {
  return testing::Pointwise(
      testing::Truly([](const auto& pair) { return Close(std::get<0>(pair), std::get<1>(pair)); }),
      expected);
}

void ExpectSame(const Results& actual, const Results& expected) {
  ASSERT_EQ(actual.size(), expected.size());
  for (const auto& [name, wanted] : expected) {
    ASSERT_TRUE(actual.contains(name)) << name;
    const Values& got = actual.at(name);
    ASSERT_EQ(got.size(), wanted.size()) << name;
    const bool exact = !name.ends_with("weights") && name != "logits" && name != "balance";
    const auto [mine, theirs] = std::ranges::mismatch(got, wanted, [exact](double a, double b) {
      return exact && !std::isnan(b) ? a == b : Close(a, b);
    });
    EXPECT_TRUE(mine == got.end())
        << name << "[" << mine - got.begin() << "] is " << *mine << ", not " << *theirs;
  }
}

void Conformance::SetUp() {
  const Way& way = GetParam();
  if (way.tensors.is_cuda() || way.call_device.is_cuda() || way.server_devices == "cuda:0") {
    SKIP_WITHOUT_GPUS(1);
    stream_ = OrDie(kernels::NewStream(kGpu));
  }
  if (!remote()) return;
  const ServerProcess& server = ServerOn(way.server_devices);
  router_ = OrDie(Router::Connect(way.tcp ? server.tcp_address : server.unix_address));
}

void Conformance::TearDown() { router_.Close(); }

Tensor Conformance::Room(const Tensor& tensor, int64_t guard_bytes) {
  const Way& way = GetParam();
  const int64_t offset = misalignment_ * SizeOf(tensor.dtype);
  Tensor shape = Bytes(tensor, offset + guard_bytes);
  shape.device = way.tensors;
  const Tensor memory =
      OrDie(way.memory == Way::Memory::kShared ? AllocateShared(shape)
                                               : kernels::Allocate(shape, way.tensors));
  Tensor placed = tensor;
  placed.data = memory.as<char>() + offset;
  placed.device = way.tensors;
  placed.owner = memory.owner;
  return placed;
}

Tensor Conformance::Place(const Tensor& tensor) {
  const bool guarded = GetParam().instruction_set != 0 && misalignment_ == 0;
  Tensor placed = guarded ? BeforeGuardPage(tensor) : Room(tensor, 0);
  Upload(Bytes(tensor), Bytes(placed));
  return placed;
}

Operator Conformance::Place(const Operator& op) {
  return WithTensors(op, [this](const Field& field) { return Place(field.tensor()); });
}

Results Conformance::Read(const Operator& op) const {
  if (stream_ != nullptr) CHECK_OK(kernels::Synchronize(kGpu, stream_.get()));
  Results results;
  WithTensors(op, [&](const Field& field) {
    if (field.role == Role::kOutput) {
      results[std::string(field.name.substr(4))] =
          ValuesOf(OrDie(kernels::Clone(field.tensor(), Device::Cpu(), nullptr)));
    }
    return Tensor();
  });
  return results;
}

Results Conformance::Run(const Operator& op) {
  Operator on_cpu = op;
  CHECK_OK(RunOn(Router::Local(), on_cpu));
  Operator placed = WithTensors(on_cpu, [this](const Field& field) {
    if (field.role != Role::kOutput) return Place(field.tensor());
    Tensor output = Room(field.tensor(), kGuardBytes);
    const std::string poison(output.span_bytes() + kGuardBytes, kPoison);
    Upload(Tensor::Vector(DType::kUint8, std::ssize(poison), poison.data()),
           Bytes(output, kGuardBytes));
    return output;
  });
  Operator call = WithTensors(placed, [](const Field& field) {
    Tensor tensor = field.tensor();
    if (GetParam().memory == Way::Memory::kWithoutOwner) tensor.owner = nullptr;
    return tensor;
  });
  hwy::SetSupportedTargetsForTest(GetParam().instruction_set);
  EXPECT_OK(RunOn(router_, call, options()));
  hwy::SetSupportedTargetsForTest(0);

  Results results = Read(placed);
  ExpectSame(results, Reference(op).results);
  const kernels::FieldList originals = kernels::FieldsOf(on_cpu);
  for (const Field& field : kernels::FieldsOf(placed).GivenTensors()) {
    const int64_t guard = field.role == Role::kOutput ? kGuardBytes : 0;
    EXPECT_TRUE(Download(Bytes(field.tensor(), guard)) ==
                Download(Bytes(originals.Find(field.name)->tensor())) + std::string(guard, kPoison))
        << field.name << " differs from the local CPU's bits, or was written past its end";
  }
  return results;
}

void Conformance::RunDecidable(Operator op, Random& random) {
  std::normal_distribution<double> normal;
  const kernels::FieldList fields = kernels::FieldsOf(op);
  const auto* logits = std::ranges::find(fields, Role::kActivations, &Field::role);
  for (int attempt = 0; logits != fields.end(); ++attempt) {
    const std::vector<int64_t> rows = Reference(op).ambiguous_rows;
    if (rows.empty()) break;
    ASSERT_LT(attempt, 100) << "the reference cannot decide row " << rows[0];
    for (const int64_t row : rows) {
      for (int64_t e = 0; e < logits->tensor().columns(); ++e) {
        Set(logits->tensor(), row, e, std::round(normal(random) * 16) / 16);
      }
    }
  }
  Run(op);
}

INSTANTIATE_TEST_SUITE_P(, Conformance, testing::ValuesIn(AllWays()),
                         [](const auto& info) { return info.param.name; });

void PrintTo(const Way& way, std::ostream* out) { *out << way.name; }

}  // namespace moeroute::test
