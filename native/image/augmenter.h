// Applies a view's edits to its resized picture.
#pragma once

#include "canvas.h"
#include "kernels.h"
#include "operations.h"

namespace feedline {

// One thread's working memory. A result never depends on what was done before.
class Augmenter {
 public:
  // Turns the picture, and applies all edits but kErase. Warps are never merged: each one blurs and cuts off corners,
  // which the next must see.
  void run(const Kernels& kernels, int turns, std::span<const Edit> edits, Canvas& canvas);

 private:
  void apply(const Edit& edit, Canvas& canvas);
  const uint8_t* grey(const Canvas& canvas);
  void sharpen(float factor, Canvas& canvas);
  void blur(double sigma, int taps, Canvas& canvas);
  void warp(const Edit& edit, Canvas& canvas);
  WarpLine surround(const Canvas& canvas);

  const Kernels* kernels_ = nullptr;
  Canvas spare_;
  Scratch<uint8_t> line_;
  Scratch<uint32_t> packed_, packed_line_;
  std::vector<int16_t> weights_;
  std::vector<const uint8_t*> window_;
};

}  // namespace feedline
