#pragma once

#include "kernels/element.h"

namespace moeroute::kernels {

// Items in runs, as ranks hold experts. The first `items % parts` runs have one more.
class Partition {
 public:
  Partition() = default;
  // There are at least as many items as parts.
  Partition(int64_t items, int64_t parts)
      : shorter_(items / parts),
        longer_(items / parts + 1),
        longer_parts_(static_cast<int32_t>(items % parts)) {}

  MOEROUTE_SHARED int32_t PartOf(int32_t item) const {
    // Each is right among the runs of its length, and not too large among the others.
    const int32_t among_longer = longer_.Floor(item);
    const int32_t among_shorter = shorter_.Floor(item > longer_parts_ ? item - longer_parts_ : 0);
    return among_longer > among_shorter ? among_longer : among_shorter;
  }
  MOEROUTE_SHARED int32_t FirstOf(int32_t part) const {
    return part * shorter_.value() + (part < longer_parts_ ? part : longer_parts_);
  }

 private:
  Divisor shorter_;
  Divisor longer_;
  int32_t longer_parts_ = 0;
};

}  // namespace moeroute::kernels
