#include "view_renderer.h"

namespace feedline {
namespace {

const Format kColourCanvas{3, true, 1, {}, {}, {}}, kGreyCanvas{1, true, 1, {}, {}, {}};

bool is_erase(const Edit& edit) { return edit.kind == EditKind::kErase; }

}  // namespace

void ViewRenderer::plan(const Recipe& recipe, Size image, uint64_t key, int number) {
  recipe_ = &recipe;
  view_ = recipe.view(image, key, number);
  filter_ = recipe.filter(key, number);
  recipe.edits(view_.size(), key, number, edits_);
  has_canvas_ = view_.turns || view_.is_padded() || !std::ranges::all_of(edits_, is_erase);
}

int ViewRenderer::most_shrink() const {
  return recipe_->draft && filter_ != Interpolation::kNearest ? feedline::most_shrink(view_) : 1;
}

void ViewRenderer::start(Grid columns, Grid rows, int step) {
  const Format& format = !has_canvas_ ? *recipe_ : recipe_->channels == 1 ? kGreyCanvas : kColourCanvas;
  resizer_.start(format, *recipe_->kernels, filter_, view_, columns, rows, step);
  if (has_canvas_) writer_.start(*recipe_, *recipe_->kernels, view_.size().width, view_.size().width);
}

void ViewRenderer::aim() {
  if (!has_canvas_) return resizer_.aim(target_);
  canvas_.reset(view_.unturned(), recipe_->channels);
  for (int c = 0; view_.is_padded() && c < canvas_.channels(); ++c) {
    std::memset(canvas_.plane(c), recipe_->fill[c], canvas_.area());
  }
  const Box content = view_.content();
  resizer_.aim({canvas_.row(0, content.top) + content.left, static_cast<ptrdiff_t>(canvas_.stride())});
}

void ViewRenderer::finish(Augmenter& augmenter) {
  const auto [width, height] = view_.size();
  if (has_canvas_) {
    augmenter.run(*recipe_->kernels, view_.turns, edits_, canvas_);
    uint8_t* pixels = writer_.interleaves() ? interleaved_.take(size_t{3} * width).data() : nullptr;
    for (int y = 0; y < height; ++y) {
      if (pixels) {
        recipe_->kernels->augment.interleave(canvas_.row(0, y), canvas_.row(1, y), canvas_.row(2, y), pixels, width);
      }
      writer_.write(target_, y, pixels ? pixels : canvas_.row(0, y), canvas_.stride());
    }
  }
  for (const Edit& edit : edits_) {
    if (is_erase(edit)) erase(edit, *recipe_, target_, width);
  }
}

}  // namespace feedline
