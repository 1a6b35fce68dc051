#include "placement.h"

#include <cmath>

#include "resizer.h"

namespace feedline {
namespace {

struct Line {
  double gain, bias;
};

Line line_of(const Stretch& axis) {
  const double gain = static_cast<double>(axis.resized) / axis.length;
  return {gain, static_cast<double>(axis.lead - axis.offset) - axis.start * gain};
}

Point corner(int x, int y) { return {static_cast<double>(x), static_cast<double>(y)}; }

}  // namespace

Placement::Placement(const Recipe& recipe, Size image, uint64_t key)
    : image_(image), view_(recipe.view(image, key, 0)) {
  Line across = line_of(view_.x);
  const Line down = line_of(view_.y);
  if (view_.flip) across = {-across.gain, view_.x.total() - across.bias};
  const Box content = view_.content();
  stages_.push_back({{across.gain, 0, across.bias, 0, down.gain, down.bias},
                     corner(content.left, content.top),
                     corner(content.right, content.bottom)});
  Point far = corner(view_.x.total(), view_.y.total());
  for (int i = 0; i < view_.turns; ++i, far = {far.y, far.x}) {
    stages_.push_back({{0, 1, 0, -1, 0, far.x}, {0, 0}, {far.y, far.x}});
  }
  std::vector<Edit> edits;
  recipe.edits(view_.size(), key, 0, edits);
  for (const Edit& edit : edits) {
    if (edit.kind != EditKind::kWarp) continue;
    warps_.push_back(edit.source);
    stages_.push_back({edit.source.inverse(), {0, 0}, far});
  }
}

std::array<int64_t, 4> Placement::window() const {
  const auto span = [](const Stretch& axis) {
    const Line line = line_of(axis);
    const int64_t first = std::llround(-line.bias / line.gain);
    const int64_t end = std::llround((axis.total() - line.bias) / line.gain);
    return std::pair(first, std::max<int64_t>(end - first, 1));
  };
  const auto [top, height] = span(view_.y);
  const auto [left, width] = span(view_.x);
  return {top, left, height, width};
}

bool Placement::move(Point& point) const {
  constexpr double kRounding = 1e-6;  // a point on the image's edge stays in view
  bool seen = true;
  for (const auto& [map, low, high] : stages_) {
    point = map(point);
    seen &= point.x >= low.x - kRounding && point.x <= high.x + kRounding && point.y >= low.y - kRounding &&
            point.y <= high.y + kRounding;
  }
  return seen;
}

void Placement::move(Point& first, Point& last) const {
  constexpr double kRounding = 1e-6;  // a box that only touches the crop's edge is empty
  for (const auto& [map, low, high] : stages_) {
    const Point a = map(first), b = map({last.x, first.y}), c = map({first.x, last.y}), d = map(last);
    first = {std::max(std::min({a.x, b.x, c.x, d.x}), low.x), std::max(std::min({a.y, b.y, c.y, d.y}), low.y)};
    last = {std::min(std::max({a.x, b.x, c.x, d.x}), high.x), std::min(std::max({a.y, b.y, c.y, d.y}), high.y)};
    if (!(last.x - first.x > kRounding && last.y - first.y > kRounding)) return void(first = last = {0, 0});
  }
}

void Placement::find_sources(std::span<int64_t> out) const {
  const Size size = view_.unturned();
  if (out.size() != static_cast<size_t>(size.width) * size.height) throw std::invalid_argument("wrong size");
  // Each later stage copies from one of the two to the other, and the last must end in `out`.
  const size_t later = (view_.turns > 0) + warps_.size();
  std::vector<int64_t> spare(later ? out.size() : 0);
  int64_t *now = out.data(), *next = spare.data();
  if (later % 2) std::swap(now, next);

  Filter columns, rows;
  nearest_filter(view_.x, columns);
  nearest_filter(view_.y, rows);
  if (view_.flip) std::ranges::reverse(columns.first);
  if (view_.is_padded()) std::fill_n(now, out.size(), -1);
  const Box content = view_.content();
  for (int y = 0; y < content.height(); ++y) {
    const int64_t start = int64_t{rows.first[y]} * image_.width;
    int64_t* row = now + ptrdiff_t{content.top + y} * size.width + content.left;
    std::ranges::transform(columns.first, row, [&](int column) { return start + column; });
  }
  if (view_.turns) {
    turn(now, size, view_.turns, next);
    std::swap(now, next);
  }
  for (const AffineMap& source : warps_) {
    warp_nearest<int64_t>(now, view_.size(), source, -1, next);
    std::swap(now, next);
  }
}

}  // namespace feedline
