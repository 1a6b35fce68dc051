// Types that all of the image code shares.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <stdexcept>

namespace feedline {

using Bytes = std::span<const uint8_t>;

// Vector loads and stores may run this far past the end of a row, so every row buffer has this much to spare.
constexpr size_t kRowSlack = 64;

// The image is at fault. The text is the cause and the remedy, for the user.
struct BadImage : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct Size {
  int width = 0, height = 0;
};

// Right and bottom are exclusive.
struct Box {
  int left = 0, top = 0, right = 0, bottom = 0;

  int width() const { return right - left; }
  int height() const { return bottom - top; }
  int64_t area() const { return int64_t{width()} * height(); }
  Box joined(const Box& other) const {
    return {std::min(left, other.left), std::min(top, other.top), std::max(right, other.right),
            std::max(bottom, other.bottom)};
  }
};

template <class T>
constexpr T ceil_div(T value, T unit) {
  return (value + unit - 1) / unit;
}

template <class T>
constexpr T round_up(T value, T unit) {
  return ceil_div(value, unit) * unit;
}

constexpr Size shrunk(Size size, int by) { return {ceil_div(size.width, by), ceil_div(size.height, by)}; }

// ITU-R BT.601 in 16-bit fixed point.
constexpr uint8_t luma(int red, int green, int blue) {
  return static_cast<uint8_t>((red * 19595 + green * 38470 + blue * 7471 + 0x8000) >> 16);
}

// The finaliser of SplitMix64: a bijection in which every input bit reaches every output bit.
constexpr uint64_t scramble(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9;
  x = (x ^ (x >> 27)) * 0x94D049BB133111EB;
  return x ^ (x >> 31);
}

}  // namespace feedline
