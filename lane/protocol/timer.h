#pragma once

#include <chrono>
#include <cstdint>
#include <thread>

#include "kernels/element.h"

namespace moeroute::lane {

// Bounds a spin, on the host or in a kernel.
class Timer {
 public:
  // In nanoseconds, by the clock of the device that calls it.
  static MOEROUTE_SHARED int64_t Now() {
#ifdef __CUDA_ARCH__
    int64_t now = 0;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
#else
    return std::chrono::steady_clock::now().time_since_epoch() / std::chrono::nanoseconds(1);
#endif
  }

  MOEROUTE_SHARED explicit Timer(int64_t timeout_ns) : timeout_ns_(timeout_ns), start_(Now()) {}

  // Rests a moment first.
  MOEROUTE_SHARED bool Expired() {
#ifndef __CUDA_ARCH__
    __builtin_ia32_pause();
    if (elapsed_ > kNsBeforeNaps) {
      std::this_thread::sleep_for(std::chrono::nanoseconds(kNsBetweenLooks));
      if (++spins_ % kSpinsBetweenYields == 0 && interrupted != nullptr && interrupted())
        start_ = INT64_MIN / 2;  // Long ago.
    } else if (++spins_ % kSpinsBetweenYields == 0) {
      std::this_thread::yield();  // The other side may be waiting for this core.
    }
#endif
    elapsed_ = Now() - start_;
    return elapsed_ > timeout_ns_;
  }

  // Gives it `timeout_ns` from now, but no more than `most_ns` in all. False if that is over.
  MOEROUTE_SHARED bool Extend(int64_t timeout_ns, int64_t most_ns) {
    timeout_ns_ = kernels::Clamp(elapsed_ + timeout_ns, timeout_ns_, most_ns);
    return elapsed_ <= timeout_ns_;
  }

  // As of the last Expired().
  MOEROUTE_SHARED int64_t elapsed_ns() const { return elapsed_; }

  // Whether it is time for a look at host memory, which takes a kernel over a microsecond.
  MOEROUTE_SHARED bool TimeToPollHost() {
    if (elapsed_ - looked_ < kNsBetweenLooks) return false;
    looked_ = elapsed_;
    return true;
  }

  // Says whether a host thread's long wait is to end now, as on Ctrl-C.
  static inline bool (*interrupted)() = nullptr;

 private:
  static constexpr int64_t kNsBetweenLooks = 50'000;
  static constexpr int64_t kNsBeforeNaps = 2'000'000;
  static constexpr uint32_t kSpinsBetweenYields = 128;

  int64_t timeout_ns_;
  int64_t start_;
  int64_t elapsed_ = 0;
  int64_t looked_ = 0;
  uint32_t spins_ = 0;
};

}  // namespace moeroute::lane
