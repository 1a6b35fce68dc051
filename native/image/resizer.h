// Antialiased resizing of one view, a row at a time, so that nothing but the result leaves the nearest cache.
#pragma once

#include "row_writer.h"

namespace feedline {

// Picks the pixel under the centre of each output.
void nearest_filter(const Stretch& axis, Filter& filter);

// Resizes along one axis and then the other, rounding to 8 bits in between.
class Resizer {
 public:
  // Input pixels are `step` bytes apart. The view's padding and turns are left to the caller.
  void start(const Format& format, const Kernels& kernels, Interpolation kind, const View& view, Grid columns,
             Grid rows, int step);
  // The pixels that the view depends on.
  Box region() const { return {across_.filter.begin, down_.begin, across_.filter.end, down_.end}; }
  // Starts a picture. Frames of one size may follow one another.
  void aim(RenderTarget target);
  // Takes the rows of `region()` in order, each from its left edge and followed by kRowSlack readable bytes.
  // True for the row that completes the picture.
  bool push(int y, const uint8_t* row);

 private:
  uint8_t* slot(int y) { return &ring_[(y & ring_mask_) * (row_bytes_ + kRowSlack)]; }
  void emit(int y);

  const Kernels* kernels_ = nullptr;
  RowWriter writer_;
  RenderTarget target_{};
  RowPass across_;
  Filter down_;
  int height_ = 0;
  bool down_first_ = false;  // the ring then holds input rows as they come
  int next_ = 0;
  size_t row_bytes_ = 0, ring_mask_ = 0;
  std::vector<uint8_t> ring_, blended_, resized_;
  std::vector<const uint8_t*> window_;
  std::vector<double> exact_;
};

}  // namespace feedline
