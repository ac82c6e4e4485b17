// libFuzzer's entry points. $MOEROUTE_FUZZ names the target, and the last argument its corpus.
#include <filesystem>
#include <fstream>

#include "tests/fuzz/targets.h"

namespace {

const moeroute::test::FuzzTarget& Target() {
  const char* name = std::getenv("MOEROUTE_FUZZ");
  static const auto kTarget = moeroute::test::FuzzTargets().at(name != nullptr ? name : "requests");
  return kTarget;
}

}  // namespace

// NOLINTNEXTLINE(readability-non-const-parameter): libFuzzer's signature.
extern "C" int LLVMFuzzerInitialize(int* argc, char*** argv) {
  const std::filesystem::path corpus = (*argv)[*argc - 1];
  int number = 0;
  for (const std::string& seed : Target().seeds())
    std::ofstream(corpus / ("seed" + std::to_string(number++)), std::ios::binary) << seed;
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static const auto kRun = Target().run;
  kRun({reinterpret_cast<const char*>(data), size});
  return 0;
}
