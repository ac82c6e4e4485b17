// Which step of a merged lane something is for.
#pragma once

#include <cstdint>

#include "kernels/element.h"
#include "kernels/size_limits.h"

namespace moeroute::lane {

inline constexpr int32_t kNoLayer = -1;

// A name cut down to what tells earlier from later. It decides what is dropped, never what is
// taken.
struct Order {
  static constexpr int kLayerBits = 10;
  static constexpr int kBits = 60;
  static_assert(kMaxLayers <= 1 << kLayerBits);

  MOEROUTE_SHARED bool Before(Order other) const { return Since(other) < 0; }
  MOEROUTE_SHARED bool Same(Order other) const { return Since(other) == 0; }
  MOEROUTE_SHARED int64_t Since(Order other) const {
    return static_cast<int64_t>((place - other.place) << (64 - kBits));
  }

  uint64_t place = 0;
};

struct Name {
  MOEROUTE_SHARED Order order() const {
    return {static_cast<uint64_t>(step) << Order::kLayerBits | static_cast<uint32_t>(layer)};
  }
  MOEROUTE_SHARED bool Is(const Name& other) const {
    return step == other.step && layer == other.layer;
  }

  int64_t step = 0;
  int32_t layer = 0;
};

// A name as a call is given it.
struct NameRef {
  MOEROUTE_SHARED Name Read() const { return {step != nullptr ? *step : name.step, name.layer}; }

  Name name;
  const int64_t* step = nullptr;  // In place of name.step.
};

}  // namespace moeroute::lane
