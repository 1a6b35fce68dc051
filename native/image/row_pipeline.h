// Turns the rows of a stored image into views: colour conversion, EXIF orientation, then resizing and augmentation.
#pragma once

#include "view_renderer.h"

namespace feedline {

// kCmyk is inverted, as in JPEG files: 255 is no ink.
enum class Pixel { kGrey, kRgb, kRgbx, kCmyk };

constexpr int bytes_of(Pixel pixel) { return pixel == Pixel::kGrey ? 1 : pixel == Pixel::kRgb ? 3 : 4; }

constexpr Size upright(Size stored, int orientation) {
  return orientation > 4 ? Size{stored.height, stored.width} : stored;
}

// All have the same number of channels.
using Recipes = std::vector<const Recipe*>;
// For each recipe, the memory of all its views.
using Outputs = std::vector<std::span<uint8_t>>;

class RowPipeline {
 public:
  explicit RowPipeline(Recipes recipes);

  int channels() const { return recipes_[0]->channels; }
  const Kernels& kernels() const { return *recipes_[0]->kernels; }
  // Those of all recipes, in order.
  int views() const { return static_cast<int>(views_.size()); }

  // Plans a sample's views, or throws BadImage. `orientation` is EXIF's, 1 to 8. If the decoder `can_shrink`, stored
  // pixels from here on are those of the image shrunk by `shrink()`, rounded up in size.
  void start(Size stored, Pixel pixel, int orientation, uint64_t key, bool can_shrink = false);
  int shrink() const { return shrink_; }
  Size size(int view) const { return views_[view].view().size(); }
  // The stored pixels that a view depends on.
  Box region(int view) const { return to_stored(views_[view].region()); }
  // Says where views go: all of them, or one.
  void set_targets(const Outputs& outputs);
  void set_target(int view, RenderTarget target) { views_[view].set_target(target); }
  // Sends the next picture to `count` views from `first`, and returns the stored pixels that they need.
  Box aim(int first, int count);
  Box aim() { return aim(0, views()); }
  // Takes the rows of that box in order, each from its left edge and followed by kRowSlack readable bytes.
  void push(const uint8_t* row);
  // Pushes that box from a whole stored picture, whose rows need no slack.
  void push_picture(const uint8_t* pixels, ptrdiff_t stride);

 private:
  Box to_stored(Box box) const;
  const uint8_t* convert(const uint8_t* row);
  void place(const uint8_t* row);
  void resize(int y, const uint8_t* row);

  Recipes recipes_;
  Size stored_;
  Pixel pixel_ = Pixel::kRgb;
  int shrink_ = 1;
  int step_ = 0;  // bytes to a pixel after conversion
  bool transposed_ = false, mirror_x_ = false, mirror_y_ = false;  // the mirrored axes are the stored ones
  std::vector<ViewRenderer> views_;
  std::span<ViewRenderer> aimed_;
  Augmenter augmenter_;
  Box upright_box_, stored_box_;
  int rows_ = 0;
  std::vector<uint8_t> converted_, turned_, last_rows_;
};

}  // namespace feedline
