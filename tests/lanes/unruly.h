// Workers of a merged lane that join late, skip, repeat and dawdle, and check each row they get.
// A step that lacks something must fail, and must not look whole.
#pragma once

#include <array>
#include <atomic>
#include <string>
#include <string_view>

#include "kernels/tensor.h"

namespace moeroute::test {

// What they and their test share, in a file. A worker may be killed between any two writes.
struct World {
  static constexpr int kSources = 3;
  static constexpr int kOwner = kSources;  // As a worker's number.
  using Counts = std::array<std::atomic<int64_t>, kSources>;
  using Tickets = std::array<std::array<char, 128>, kSources>;

  static World& In(const std::string& folder);

  Device device;
  bool carries_tokens = false;
  std::atomic<int64_t> position;  // The layers that the owners have begun, over all steps.
  std::atomic<int> owners;        // Those that have opened a lane.
  std::array<Tickets, 64> tickets;
  Counts taken;     // Steps in which the owner had the source's own rows.
  Counts missed;    // Steps in which it named the source, and had no rows of it.
  Counts answered;  // Steps in which the source had its own rows of the reply.
  std::atomic<int64_t> wrong;
};

// The test program is a worker, given this, a folder, the worker's number and a seed. The folder
// has the world and the server's socket.
inline constexpr std::string_view kUnrulyWorkerFlag = "--unruly-worker";
[[noreturn]] void BeUnrulyWorker(const std::string& folder, int number, uint64_t seed);

}  // namespace moeroute::test
