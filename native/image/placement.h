// Takes an image's annotations to where one view shows them.
#pragma once

#include "recipe.h"

namespace feedline {

class Placement {
 public:
  // For the first view of the sample with this key. Throws BadImage.
  Placement(const Recipe& recipe, Size image, uint64_t key);

  const View& view() const { return view_; }
  // The part of the image that the view shows before any warp, to the nearest pixel. Padding lies outside the image.
  std::array<int64_t, 4> window() const;  // top, left, height, width
  // Whether any pixel of the view may come from none of the image.
  bool has_blanks() const { return view_.is_padded() || !warps_.empty(); }

  // Returns whether the point is still in view.
  bool move(Point& point) const;
  // Becomes the box around what is still in view of it, and has no area if nothing is.
  void move(Point& top_left, Point& bottom_right) const;
  // For each pixel of the view, the number of the image's pixel under its centre, or -1.
  void find_sources(std::span<int64_t> out) const;

 private:
  // A map, after which only what lies from `low` to `high` is in view.
  struct Stage {
    AffineMap map;
    Point low, high;
  };

  Size image_;
  View view_;
  std::vector<AffineMap> warps_;  // from each result to its picture
  std::vector<Stage> stages_;
};

}  // namespace feedline
