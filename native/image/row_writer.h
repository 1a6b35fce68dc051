// Stores rows of 8-bit levels in a result's type and layout.
#pragma once

#include "recipe.h"

namespace feedline {

class RowWriter {
 public:
  // Rows hold `width` pixels, and lie `pitch` pixels apart in the target. `format` must outlive the other calls.
  void start(const Format& format, const Kernels& kernels, int width, int pitch);
  // Whether the levels of a pixel lie side by side, both in what `write` takes and in the target.
  bool interleaves() const { return interleaved_ > 1; }
  // Otherwise the channels of `levels` are `plane` bytes apart.
  void write(RenderTarget target, int y, const uint8_t* levels, size_t plane) const;

 private:
  const Format* format_ = nullptr;
  const Kernels* kernels_ = nullptr;
  int planes_ = 0, interleaved_ = 0;
  size_t count_ = 0, pitch_ = 0;  // in values of one plane
  std::vector<float> gain_, bias_;
};

// Overwrites the box of a kErase edit in a finished view of this `width`.
void erase(const Edit& edit, const Format& format, RenderTarget target, int width);

}  // namespace feedline
