// The inner loops of augmentation, over planes of 8-bit levels. Every set of kernels gives the same bytes.
#pragma once

#include <array>

#include "common.h"

namespace feedline {

using LevelTable = std::array<uint8_t, 256>;

// For each 256th of a pixel, the weights of the four pixels around it. Each four add up to 1 << 14.
using WarpWeights = std::array<std::array<int16_t, 4>, 256>;

// Points along a line through a picture, in 32.32 fixed point. A point weighs 4 x 4 pixels, from its whole part on.
struct WarpLine {
  const uint32_t* pixels;  // a byte for each of three channels, and a spare one
  ptrdiff_t stride;        // in pixels
  const WarpWeights* weights;
  int64_t x, y, step_x, step_y;

  const uint32_t* corner() const { return pixels + (y >> 32) * stride + (x >> 32); }
  const int16_t* across() const { return (*weights)[x >> 24 & 255].data(); }
  const int16_t* down() const { return (*weights)[y >> 24 & 255].data(); }
  void advance() { x += step_x, y += step_y; }
};

struct AugmentKernels {
  // `count` is a multiple of 32.
  void (*look_up)(const LevelTable& table, uint8_t* levels, size_t count);
  void (*grey)(const uint8_t* red, const uint8_t* green, const uint8_t* blue, uint8_t* out, size_t count);
  // levels = base + factor * (levels - base), rounded down
  void (*blend)(const uint8_t* base, float factor, uint8_t* levels, size_t count);
  // `shift` is in 255ths of the circle.
  void (*shift_hue)(uint8_t* red, uint8_t* green, uint8_t* blue, int shift, size_t count);
  // Weighs each level five times and its eight neighbours once.
  void (*smooth)(const uint8_t* levels, ptrdiff_t stride, uint8_t* out, size_t count);
  uint64_t (*sum)(const uint8_t* levels, size_t count);
  void (*interleave)(const uint8_t* red, const uint8_t* green, const uint8_t* blue, uint8_t* out, size_t count);
  // Between planes and the pixels of a WarpLine.
  void (*pack)(const uint8_t* red, const uint8_t* green, const uint8_t* blue, uint32_t* out, size_t count);
  void (*unpack)(const uint32_t* pixels, int channel, uint8_t* out, size_t count);
  // Rounds down.
  void (*warp)(WarpLine line, uint32_t* out, size_t count);
};

extern const AugmentKernels kPortableAugmentKernels;
#if defined(__x86_64__)
extern const AugmentKernels kAvx2AugmentKernels;
#endif

}  // namespace feedline
