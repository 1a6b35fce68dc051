// Turns a PNG's unfiltered rows into 8-bit levels without alpha, and notices what is lost by that.
#pragma once

#include <array>

#include "png_header.h"
#include "row_pipeline.h"

namespace feedline {

// Gives a byte to each of the first samples of a row, which have up to 8 bits.
void widen_samples(const uint8_t* row, int depth, std::span<uint8_t> out);

class PngPixels {
 public:
  // `header` must outlive the other calls for its image.
  void start(const PngHeader& header);
  // What `convert` gives.
  Pixel pixel() const;
  // The pixels of `row` from `left` to `right`. They are followed by kRowSlack readable bytes if `row` is.
  const uint8_t* convert(const uint8_t* row, int left, int right);

  // Whether the next row, all of it, could still change `is_transparent` or `is_dark`.
  bool is_undecided() const { return undecided_; }
  void inspect(const uint8_t* row);
  // Whether any pixel is less than opaque.
  bool is_transparent() const { return transparent_; }
  // Whether this is 16-bit grey that is not all black, and uses only the darkest sixteenth of its range.
  bool is_dark() const { return undecided_ && grey_bits_; }

 private:
  bool has_transparent_pixel(const uint8_t* row) const;

  const PngHeader* header_ = nullptr;
  std::array<std::array<uint8_t, 4>, 256> palette_;  // RGBA
  Scratch<uint8_t> converted_;
  bool undecided_ = false, transparent_ = false;
  unsigned grey_bits_ = 0;  // those set in any 16-bit grey so far
};

}  // namespace feedline
