// Makes one view from the rows of an upright image.
#pragma once

#include "augmenter.h"
#include "resizer.h"

namespace feedline {

// A view that is only resized, or erased too, goes straight to its target. Any other is finished on a canvas.
class ViewRenderer {
 public:
  // Draws view number `number` of the sample with this key. `recipe` must outlive the other calls.
  void plan(const Recipe& recipe, Size image, uint64_t key, int number);
  const Recipe& recipe() const { return *recipe_; }
  const View& view() const { return view_; }
  // The most by which the image may shrink while it is decoded.
  int most_shrink() const;

  // Input pixels are `step` bytes apart.
  void start(Grid columns, Grid rows, int step);
  // The pixels that the view depends on.
  Box region() const { return resizer_.region(); }
  void set_target(RenderTarget target) { target_ = target; }
  // Starts a picture. Frames of one size may follow one another.
  void aim();
  // As `Resizer::push`.
  void push(int y, const uint8_t* row, Augmenter& augmenter) {
    if (resizer_.push(y, row)) finish(augmenter);
  }

 private:
  void finish(Augmenter& augmenter);

  const Recipe* recipe_ = nullptr;
  View view_{};
  Interpolation filter_ = Interpolation::kNearest;
  std::vector<Edit> edits_;
  RenderTarget target_{};
  Resizer resizer_;
  bool has_canvas_ = false;
  Canvas canvas_;
  RowWriter writer_;
  Scratch<uint8_t> interleaved_;
};

}  // namespace feedline
