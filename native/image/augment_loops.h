// The kernels of augmentation that a compiler vectorises well. They are compiled once for each instruction set.
// Where they round down, so does Pillow, on which published recipes were tuned.
#pragma once

#include <cstdlib>

#include "augment_kernels.h"

namespace feedline::loops {

using In = const uint8_t* __restrict;
using Out = uint8_t* __restrict;

inline uint8_t clamped(int level) { return static_cast<uint8_t>(std::min(std::max(level, 0), 255)); }

inline void grey(In red, In green, In blue, Out out, size_t count) {
  for (size_t i = 0; i < count; ++i) out[i] = luma(red[i], green[i], blue[i]);
}

inline void blend(In base, float factor, Out levels, size_t count) {
  for (size_t i = 0; i < count; ++i) {
    const float from = base[i];
    levels[i] = clamped(static_cast<int>(from + factor * (levels[i] - from)));
  }
}

// By way of 8-bit hue, saturation and value. Conditions are masks, since a branch would keep the loop scalar.
inline void shift_hue(Out red, Out green, Out blue, int shift, size_t count) {
  for (size_t i = 0; i < count; ++i) {
    const int r = red[i], g = green[i], b = blue[i];
    const int value = std::max(r, std::max(g, b)), chroma = value - std::min(r, std::min(g, b));
    const int is_red = -(r == value), is_green = -(g == value) & ~is_red, is_blue = ~(is_red | is_green);
    const int sixths = (is_red & (g - b + (-(g < b) & 6 * chroma))) | (is_green & (2 * chroma + b - r)) |
                       (is_blue & (4 * chroma + r - g));
    const auto over = [](float top, int bottom) { return static_cast<int>(top / (bottom + !bottom)); };
    const int hue = over(sixths * 42.5f, chroma), saturation = over(chroma * 255.0f, value);
    const int angle = 6 * ((hue + shift) & 255);  // a sixth of the circle is 255
    const float drop = static_cast<float>(value) * static_cast<float>(saturation) * (1.0f / (255 * 255));
    const auto level = [&](int distance) {
      const int past = distance - 255, over_low = past & ~(past >> 31), spare = over_low - 255;
      return static_cast<uint8_t>(static_cast<int>(value + 0.5f - drop * (255 + (spare & spare >> 31))));
    };
    // Each colour falls as the hue goes from one sixth to two sixths away from its own.
    red[i] = level(765 - std::abs(angle - 765));
    green[i] = level(765 - std::abs(765 - std::abs(angle - 510)));
    blue[i] = level(765 - std::abs(765 - std::abs(angle - 1020)));
  }
}

inline void smooth(In levels, ptrdiff_t stride, Out out, size_t count) {
  for (size_t i = 0; i < count; ++i) {
    const auto three = [&](ptrdiff_t row) { return (levels + i)[row - 1] + (levels + i)[row] + (levels + i)[row + 1]; };
    out[i] = static_cast<uint16_t>(three(-stride) + three(0) + three(stride) + 4 * levels[i] + 6) / 13;
  }
}

inline uint64_t sum(In levels, size_t count) {
  constexpr size_t kRun = 1 << 23;  // whose sum fits 32 bits
  uint64_t total = 0;
  for (size_t start = 0; start < count; start += kRun) {
    uint32_t part = 0;
    for (size_t i = start, end = std::min(count, start + kRun); i < end; ++i) part += levels[i];
    total += part;
  }
  return total;
}

inline void interleave(In red, In green, In blue, Out out, size_t count) {
  for (size_t i = 0; i < count; ++i) out[3 * i] = red[i], out[3 * i + 1] = green[i], out[3 * i + 2] = blue[i];
}

inline void pack(In red, In green, In blue, uint32_t* __restrict out, size_t count) {
  for (size_t i = 0; i < count; ++i) out[i] = red[i] | green[i] << 8 | blue[i] << 16;
}

inline void unpack(const uint32_t* __restrict pixels, int channel, Out out, size_t count) {
  for (size_t i = 0; i < count; ++i) out[i] = static_cast<uint8_t>(pixels[i] >> 8 * channel);
}

inline void warp(WarpLine line, uint32_t* __restrict out, size_t count) {
  for (size_t i = 0; i < count; ++i, line.advance()) {
    const uint32_t* row = line.corner();
    const int16_t *across = line.across(), *down = line.down();
    int32_t sums[4] = {};
    for (int y = 0; y < 4; ++y, row += line.stride) {
      for (int c = 0; c < 4; ++c) {
        int32_t part = 0;
        for (int x = 0; x < 4; ++x) part += static_cast<int16_t>(row[x] >> 8 * c & 255) * across[x];
        sums[c] += static_cast<int16_t>(part >> 8) * down[y];
      }
    }
    out[i] = clamped(sums[0] >> 20) | clamped(sums[1] >> 20) << 8 | clamped(sums[2] >> 20) << 16;
  }
}

}  // namespace feedline::loops
