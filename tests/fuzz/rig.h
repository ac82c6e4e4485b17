#pragma once

#include <cstring>
#include <filesystem>

#include "server/parts.h"
#include "tests/support/calls.h"

namespace moeroute::test {

// A CPU server that lives as long as the process.
inline server::Parts& FuzzedServer() {
  static const auto kFolder =
      std::filesystem::path("/tmp") / absl::StrCat("moeroute-fuzz-", getpid());
  static Server* const kServer = [] {
    std::atexit([] { std::filesystem::remove_all(kFolder); });
    return OrDie(Server::Start({{"unix:" + (kFolder / "s").string()}, {"cpu"}})).release();
  }();
  return server::Parts::Of(*kServer);
}

// Zeros on the heap, where AddressSanitizer sees the ends.
inline std::shared_ptr<server::Buffer> HeapBuffer(uint64_t bytes) {
  void* data = nullptr;
  CHECK_EQ(posix_memalign(&data, 256, bytes), 0);
  auto buffer = std::make_shared<server::Buffer>();
  buffer->region = {{std::memset(data, 0, bytes), std::free}, bytes};
  return buffer;
}

// Takes a value off the front, with zeros past the end.
template <class T>
T Take(std::string_view& input) {
  T value = {};
  input.remove_prefix(input.copy(reinterpret_cast<char*>(&value), sizeof(T)));
  return value;
}

}  // namespace moeroute::test
