#pragma once

#include <string_view>

#include "lane/protocol/ring.h"

namespace moeroute::lane {

// What `why_slow` says of a source. Empty if it is well placed.
inline std::string_view Explain(Slowness slowness) {
  if (slowness.time_sliced) {
    return "takes turns on the GPU with the lane's owner, for milliseconds a step; run both under "
           "MPS, or on two GPUs";
  }
  if (!slowness.through_host) return "";
  return "cannot reach the memory of the owner's GPU, so its tokens go through the host's";
}

}  // namespace moeroute::lane
