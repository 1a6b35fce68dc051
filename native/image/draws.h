// The random choices of one view.
#pragma once

#include <utility>

#include "common.h"

namespace feedline {

using Range = std::pair<double, double>;

// Each kind of choice has its own stream, so that asking for one never moves another. Operation i of `augment` has
// the stream kOperations + i.
enum Stream : uint64_t { kCropStream, kTurnStream, kFilterStream, kOperations };

// SplitMix64. Saved runs depend on its draws and on their order.
class Draws {
 public:
  Draws(uint64_t key, int view, uint64_t stream) : state_(scramble(scramble(key) + view + (stream << 32))) {}

  uint64_t bits() { return scramble(state_ += 0x9E3779B97F4A7C15); }
  double unit() { return static_cast<double>(bits() >> 11) * 0x1p-53; }
  double between(double low, double high) { return low + (high - low) * unit(); }
  double within(Range range) { return between(range.first, range.second); }
  int64_t up_to(int64_t most) { return std::min(most, static_cast<int64_t>(unit() * (most + 1.0))); }
  bool coin() { return unit() < 0.5; }

 private:
  uint64_t state_;
};

}  // namespace feedline
