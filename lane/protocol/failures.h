// How a call that cannot return an error, since a GPU performs it later, tells its host.
#pragma once

#include "lane/protocol/name.h"
#include "lane/protocol/word.h"

namespace moeroute::lane {

enum class Failure : uint8_t {
  kSourceIsLate,
  kSourceMismatches,  // It sent other rows or inputs than the step takes.
  kNoReply,
  kOwnerHasGone,
  kSkippedReceive,
  kSkippedReply,
  kWaitWithoutSubmit,
};

// In host memory.
struct Failures {
  struct Cause {
    Failure failure;
    int16_t layer;
    uint32_t sources;  // A bit for each that is concerned.
  };

  MOEROUTE_SHARED void Record(Failure failure, const Name& name, uint32_t sources = 0) {
    last_step.Put(name.step);
    last_cause.Put({failure, static_cast<int16_t>(name.layer), sources});
    Fence(Reach::kEverybody);
    count.Increment();
  }

  Counter count;
  Word<int64_t> last_step;
  Word<Cause> last_cause;
};

}  // namespace moeroute::lane
