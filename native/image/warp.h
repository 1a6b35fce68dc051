// Affine maps, on coordinates in which pixel (i, j) is the square from (i, j) to (i + 1, j + 1).
#pragma once

#include "common.h"

namespace feedline {

struct Point {
  double x, y;

  bool lies_in(Size size) const { return x >= 0 && x < size.width && y >= 0 && y < size.height; }
};

struct AffineMap {
  double xx = 1, xy = 0, x0 = 0, yx = 0, yy = 1, y0 = 0;

  Point operator()(Point p) const { return {xx * p.x + xy * p.y + x0, yx * p.x + yy * p.y + y0}; }
  Point of_pixel(int x, int y) const { return (*this)({x + 0.5, y + 0.5}); }
  AffineMap inverse() const {
    const double d = xx * yy - xy * yx;
    return {yy / d, -xy / d, (xy * y0 - yy * x0) / d, -yx / d, xx / d, (yx * x0 - xx * y0) / d};
  }
};

// Gives each pixel of `out` the pixel of `in` that holds the `source` of its centre, or else `fill`. Both are dense.
template <class T>
void warp_nearest(const T* in, Size size, const AffineMap& source, T fill, T* out) {
  for (int y = 0; y < size.height; ++y) {
    for (int x = 0; x < size.width; ++x) {
      const Point p = source.of_pixel(x, y);
      *out++ = p.lies_in(size) ? in[static_cast<ptrdiff_t>(p.y) * size.width + static_cast<ptrdiff_t>(p.x)] : fill;
    }
  }
}

}  // namespace feedline
