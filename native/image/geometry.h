// Which part of an upright image a view shows.
#pragma once

#include <vector>

#include "draws.h"

namespace feedline {

enum class Crop { kNone, kCenter, kRandomResized, kRandom, kPad };

// Bounds on a result that keeps the image's shape.
struct Fit {
  int64_t min_pixels = 0, max_pixels = 0;
  int multiple_of = 0;  // zero if there are no bounds
};

struct CropRule {
  Size size;  // of the result; zero if that follows from each image
  Crop crop = Crop::kNone;
  Range scale, ratio;  // kRandomResized: the ranges of the area's share and of width / height
  Size cover;          // kCenter without `resize`: the image is resized until it just covers this
  bool flip = false;
  int views = 1;
  std::pair<int, int> resize{};  // the range of the shorter side before a crop, or zeros
  Fit fit{};
  bool turns = false;  // by a random number of quarter turns
  bool pads = false;   // an image that is smaller than its window, rather than refusing it
  int multiple = 1;    // the view is that of an image this many times smaller, and is as many times larger
  // In place of `size` and `cover`: the image just covers the nearest of these, which run from tall to wide.
  std::vector<Size> buckets{};
};

// Along one axis, `length` pixels from `start` are resized to `resized`, of which `count` from `offset` are kept.
// `lead` blank pixels come before them and `trail` after.
struct Stretch {
  int start, length;
  int64_t resized, offset;
  int count;
  int lead = 0, trail = 0;

  int total() const { return lead + count + trail; }
};

// The stretches come first, then the flip, then the turns.
struct View {
  Stretch x, y;
  bool flip;
  int turns = 0;  // anticlockwise

  Size unturned() const { return {x.total(), y.total()}; }
  Size size() const { return turns % 2 ? Size{y.total(), x.total()} : unturned(); }
  // Where the image lies before the turns.
  Box content() const {
    const int left = flip ? x.trail : x.lead;
    return {left, y.lead, left + x.count, y.lead + y.count};
  }
  bool is_padded() const { return x.count != x.total() || y.count != y.total(); }
};

// How the pixels that a decoder gives lie along one axis: each stands for `shrink` of the image's, and the first
// starts `overhang` of those before the image does.
struct Grid {
  int shrink = 1, overhang = 0;
};

// The most of 1, 2, 4 and 8 by which the image can shrink and still give the view twice its size.
int most_shrink(const View& view);

// View number `view` of the sample with this key. Centre crops of several views are spread along the longer side.
// Throws BadImage if the image cannot give one.
View choose_view(const CropRule& rule, Size image, uint64_t key, int view);

// Writes the dense picture `in`, of `size`, to `out` after 1 to 3 anticlockwise quarter turns.
template <class T>
void turn(const T* in, Size size, int turns, T* out) {
  const ptrdiff_t width = size.width, height = size.height;
  if (turns == 2) return void(std::reverse_copy(in, in + width * height, out));
  for (ptrdiff_t y = 0; y < width; ++y) {
    const T* column = turns == 1 ? in + width - 1 - y : in + (height - 1) * width + y;
    const ptrdiff_t step = turns == 1 ? width : -width;
    for (ptrdiff_t x = 0; x < height; ++x) *out++ = column[x * step];
  }
}

}  // namespace feedline
