#include "row_pipeline.h"

namespace feedline {
namespace {

// What is left of the light that black lets through, once a coloured ink has taken its share.
uint8_t under_ink(int inverted_ink, int inverted_black) {
  return static_cast<uint8_t>(inverted_black - ((255 - inverted_ink) * inverted_black + 127) / 255);
}

template <int kStep>
void scatter(const uint8_t* row, int count, uint8_t* out, ptrdiff_t stride) {
  for (ptrdiff_t x = 0; x < count; ++x) std::memcpy(out + x * stride, row + x * kStep, kStep);
}

}  // namespace

RowPipeline::RowPipeline(Recipes recipes) : recipes_(std::move(recipes)) {
  if (recipes_.empty()) throw std::invalid_argument("there is no recipe");
  for (const Recipe* recipe : recipes_) {
    if (!recipe || recipe->channels != channels()) throw std::invalid_argument("the recipes differ in their channels");
    views_.resize(views_.size() + recipe->rule.views);
  }
}

void RowPipeline::start(Size stored, Pixel pixel, int orientation, uint64_t key, bool can_shrink) {
  pixel_ = pixel;
  step_ = channels() == 1 ? 1 : bytes_of(pixel);
  transposed_ = orientation > 4;
  mirror_x_ = orientation == 2 || orientation == 3 || orientation == 7 || orientation == 8;
  mirror_y_ = orientation == 3 || orientation == 4 || orientation == 6 || orientation == 7;
  shrink_ = can_shrink ? 8 : 1;
  auto planned = views_.begin();
  for (const Recipe* recipe : recipes_) {
    for (int number = 0; number < recipe->rule.views; ++number, ++planned) {
      planned->plan(*recipe, upright(stored, orientation), key, number);
      shrink_ = std::min(shrink_, planned->most_shrink());
    }
  }
  stored_ = shrunk(stored, shrink_);
  // The last stored pixel may stick out of the image, and a mirror makes it the first.
  Grid columns{shrink_, mirror_x_ ? stored_.width * shrink_ - stored.width : 0};
  Grid rows{shrink_, mirror_y_ ? stored_.height * shrink_ - stored.height : 0};
  if (transposed_) std::swap(columns, rows);
  for (ViewRenderer& view : views_) view.start(columns, rows, step_);
}

void RowPipeline::set_targets(const Outputs& outputs) {
  if (outputs.size() != recipes_.size()) throw std::invalid_argument("each recipe needs an output");
  auto view = views_.begin();
  for (size_t i = 0; i < outputs.size(); ++i) {
    const Recipe& recipe = *recipes_[i];
    const size_t count = recipe.rule.views;
    for (size_t number = 0; number < count; ++number, ++view) {
      const size_t bytes = recipe.bytes(view->view().size());
      if (outputs[i].size() != bytes * count) throw std::invalid_argument("an output has the wrong size");
      view->set_target({&outputs[i][number * bytes], static_cast<ptrdiff_t>(bytes / recipe.channels)});
    }
  }
}

Box RowPipeline::to_stored(Box box) const {
  if (transposed_) box = {box.top, box.left, box.bottom, box.right};
  if (mirror_x_) box = {stored_.width - box.right, box.top, stored_.width - box.left, box.bottom};
  if (mirror_y_) box = {box.left, stored_.height - box.bottom, box.right, stored_.height - box.top};
  return box;
}

Box RowPipeline::aim(int first, int count) {
  aimed_ = std::span(views_).subspan(first, count);
  upright_box_ = aimed_[0].region();
  for (ViewRenderer& view : aimed_) {
    view.aim();
    upright_box_ = upright_box_.joined(view.region());
  }
  rows_ = 0;
  return stored_box_ = to_stored(upright_box_);
}

void RowPipeline::push(const uint8_t* row) {
  row = convert(row);
  if (!transposed_ && !mirror_x_ && !mirror_y_) return resize(upright_box_.top + rows_++, row);
  place(row);
  if (++rows_ < stored_box_.height()) return;
  const size_t stride = static_cast<size_t>(upright_box_.width()) * step_;
  for (int y = 0; y < upright_box_.height(); ++y) resize(upright_box_.top + y, &turned_[y * stride]);
}

void RowPipeline::push_picture(const uint8_t* pixels, ptrdiff_t stride) {
  const ptrdiff_t step = bytes_of(pixel_), length = stored_box_.width() * step;
  const uint8_t* end = pixels + std::max<ptrdiff_t>(0, (stored_.height - 1) * stride) + stored_.width * step;
  for (int y = stored_box_.top; y < stored_box_.bottom; ++y) {
    const uint8_t* row = pixels + y * stride + stored_box_.left * step;
    if (end - row < length + static_cast<ptrdiff_t>(kRowSlack)) {
      last_rows_.resize(length + kRowSlack);
      row = static_cast<uint8_t*>(std::memcpy(last_rows_.data(), row, length));
    }
    push(row);
  }
}

const uint8_t* RowPipeline::convert(const uint8_t* row) {
  const size_t width = stored_box_.width(), step = bytes_of(pixel_);
  const bool to_grey = step_ == 1 && pixel_ != Pixel::kGrey;
  if (pixel_ != Pixel::kCmyk && !to_grey) return row;
  converted_.resize(width * 4 + kRowSlack);
  uint8_t* out = converted_.data();
  if (pixel_ == Pixel::kCmyk) {
    for (size_t at = 0; at < 4 * width; at += 4) {
      for (size_t c = 0; c < 3; ++c) out[at + c] = under_ink(row[at + c], row[at + 3]);
    }
    row = out;
  }
  if (to_grey) {
    for (size_t x = 0; x < width; ++x) out[x] = luma(row[x * step], row[x * step + 1], row[x * step + 2]);
  }
  return out;
}

void RowPipeline::place(const uint8_t* row) {
  if (rows_ == 0) turned_.resize(upright_box_.area() * step_ + kRowSlack);
  const ptrdiff_t down = ptrdiff_t{upright_box_.width()} * step_;
  const ptrdiff_t along_x = transposed_ ? down : step_, along_y = transposed_ ? step_ : down;
  const int width = stored_box_.width(), y = mirror_y_ ? stored_box_.height() - 1 - rows_ : rows_;
  uint8_t* out = &turned_[y * along_y + (mirror_x_ ? (width - 1) * along_x : 0)];
  (step_ == 1 ? scatter<1> : step_ == 3 ? scatter<3> : scatter<4>)(row, width, out, mirror_x_ ? -along_x : along_x);
}

void RowPipeline::resize(int y, const uint8_t* row) {
  for (ViewRenderer& view : aimed_) {
    view.push(y, row + static_cast<size_t>(view.region().left - upright_box_.left) * step_, augmenter_);
  }
}

}  // namespace feedline
