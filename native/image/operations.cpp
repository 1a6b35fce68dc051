#include "operations.h"

#include <cmath>
#include <numbers>

namespace feedline {
namespace {

using enum EditKind;

double radians(double degrees) { return degrees * (std::numbers::pi / 180); }

// `map`, which keeps the origin in place, made to keep `center` in place instead.
AffineMap about(Point center, AffineMap map) {
  const Point moved = map(center);
  map.x0 = center.x - moved.x;
  map.y0 = center.y - moved.y;
  return map;
}

// Draws the edits of one operation. Saved runs depend on the order of the draws.
class EditDrawer {
 public:
  EditDrawer(const Operation& operation, Subject subject, Draws draws, std::vector<Edit>& edits)
      : operation_(operation), subject_(subject), draws_(draws), edits_(edits),
        width_(subject.size.width / subject.multiple), height_(subject.size.height / subject.multiple) {}

  void draw() {
    if (draws_.unit() >= operation_.chance) return;
    switch (operation_.kind) {
      case OperationKind::kColorJitter: return jitter();
      case OperationKind::kGrayscale: return add(kGrey);
      case OperationKind::kSolarize: return add(kSolarize, from_range(0));
      case OperationKind::kGaussianBlur: return add(kBlur, from_range(0));
      case OperationKind::kAffine: return affine();
      case OperationKind::kRandAugment:
        for (int i = 0; i < operation_.count; ++i) rand_augment();
        return;
      case OperationKind::kTrivialAugment: return trivial_augment();
      case OperationKind::kErase: return erase();
    }
  }

 private:
  double from_range(int number) { return draws_.within(operation_.ranges[number]); }
  double sign() { return draws_.coin() ? -1 : 1; }
  Point center() const { return {width_ / 2.0, height_ / 2.0}; }
  void add(EditKind kind, double amount = 0) { edits_.push_back({kind, amount, &operation_}); }

  void warp(AffineMap source) {
    source.x0 *= subject_.multiple;
    source.y0 *= subject_.multiple;
    Interpolation kind = settled(subject_.interpolation, draws_);
    if (kind == Interpolation::kLanczos) kind = Interpolation::kBicubic;
    if (kind == Interpolation::kArea) kind = Interpolation::kBilinear;
    edits_.push_back({kWarp, 0, &operation_, source, kind});
  }

  // Anticlockwise.
  void rotate(double degrees) {
    const double cos = std::cos(radians(degrees)), sin = std::sin(radians(degrees));
    warp(about(center(), {cos, -sin, 0, sin, cos, 0}));
  }

  void jitter() {
    std::array order{0, 1, 2, 3};
    for (int i = 3; i > 0; --i) std::swap(order[i], order[draws_.up_to(i)]);
    for (const int i : order) {
      const double amount = from_range(i), neutral = i == 3 ? 0 : 1;
      constexpr EditKind kKinds[] = {kBrightness, kContrast, kSaturation, kHue};
      if (operation_.ranges[i] != Range{neutral, neutral}) add(kKinds[i], amount);
    }
  }

  // About the centre: shear across, shear down, scale, turn clockwise, and then shift by whole pixels.
  void affine() {
    const double angle = radians(from_range(0));
    const double right = std::nearbyint(from_range(1) * width_), down = std::nearbyint(from_range(2) * height_);
    const double scale = from_range(3);
    const double lean = std::tan(radians(from_range(4))), tilt = std::tan(radians(from_range(5)));
    const double cos = scale * std::cos(angle), sin = scale * std::sin(angle);
    const Point x_axis{cos + sin * tilt, sin - cos * tilt};
    AffineMap forward = about(center(), {x_axis.x, -sin - lean * x_axis.x, 0, x_axis.y, cos - lean * x_axis.y, 0});
    forward.x0 += right;
    forward.y0 += down;
    warp(forward.inverse());
  }

  // From 0 to 1.
  double magnitude() {
    double level = from_range(0);
    if (std::isinf(operation_.deviation)) {
      level *= draws_.unit();
    } else {
      const double radius = std::sqrt(-2 * std::log(1 - draws_.unit()));
      level += operation_.deviation * radius * std::cos(2 * std::numbers::pi * draws_.unit());
    }
    return std::clamp(level, 0.0, 10.0) / 10;
  }

  // One of fifteen changes, each of which is skipped half of the time.
  void rand_augment() {
    const int64_t choice = draws_.up_to(14);
    if (draws_.coin()) return;
    const double level = magnitude(), either = level * sign();
    const bool increasing = operation_.increasing;
    const double factor = increasing ? std::max(0.1, 1 + either * 0.9) : level * 1.8 + 0.1;
    const auto share_of = [&](double most) {
      return increasing ? most - std::floor(level * most) : std::floor(level * most);
    };
    switch (choice) {
      case 0: return add(kAutoContrast);
      case 1: return add(kEqualize);
      case 2: return add(kInvert);
      case 3: return rotate(either * 30);
      case 4: return add(kPosterize, share_of(4));
      case 5: return add(kSolarize, share_of(256));
      case 6: return add(kSolarizeAdd, std::floor(level * 110));
      case 7: return add(kSaturation, factor);
      case 8: return add(kContrast, factor);
      case 9: return add(kBrightness, factor);
      case 10: return add(kSharpness, factor);
      case 11: return warp({.xy = either * 0.3});
      case 12: return warp({.yx = either * 0.3});
      case 13: return warp({.x0 = either * 0.45 * width_});
      default: return warp({.y0 = either * 0.45 * height_});
    }
  }

  // One of thirteen changes or none, at one of 31 strengths.
  void trivial_augment() {
    const int64_t choice = draws_.up_to(13);
    const auto bin = static_cast<double>(draws_.up_to(30));
    const double either = bin / 30 * sign(), factor = 1 + either * 0.99;
    // torchvision's middle strength is 15.999999 pixels, which it then rounds down.
    const double shift = std::trunc(either * (bin == 15 ? 31 : 32));
    switch (choice) {
      case 0: return warp({.xy = either * 0.99});
      case 1: return warp({.yx = either * 0.99});
      case 2: return warp({.x0 = shift});
      case 3: return warp({.y0 = shift});
      case 4: return rotate(either * 135);
      case 5: return add(kBrightness, factor);
      case 6: return add(kSaturation, factor);
      case 7: return add(kContrast, factor);
      case 8: return add(kSharpness, factor);
      case 9: return add(kPosterize, 8 - std::nearbyint(bin / 5));
      case 10: return add(kSolarize, 255 - 8.5 * bin);
      case 11: return add(kAutoContrast);
      case 12: return add(kEqualize);
    }
  }

  // Ten tries at a box that leaves some of each side.
  void erase() {
    const auto [flattest, tallest] = operation_.ranges[1];
    for (int attempt = 0; attempt < 10; ++attempt) {
      const double area = from_range(0) * width_ * height_;
      const double ratio = std::exp(draws_.between(std::log(flattest), std::log(tallest)));
      const double h = std::nearbyint(std::sqrt(area * ratio)), w = std::nearbyint(std::sqrt(area / ratio));
      if (!(w < width_ && h < height_)) continue;
      const auto rows = static_cast<int>(h), columns = static_cast<int>(w), by = subject_.multiple;
      const auto top = static_cast<int>(draws_.up_to(height_ - rows));
      const auto left = static_cast<int>(draws_.up_to(width_ - columns));
      const Box box{left * by, top * by, (left + columns) * by, (top + rows) * by};
      return edits_.push_back({.kind = kErase, .operation = &operation_, .box = box, .seed = draws_.bits()});
    }
  }

  const Operation& operation_;
  Subject subject_;
  Draws draws_;
  std::vector<Edit>& edits_;
  int width_, height_;
};

}  // namespace

void draw_edits(std::span<const Operation> operations, Subject subject, uint64_t key, int view,
                std::vector<Edit>& edits) {
  edits.clear();
  for (size_t i = 0; i < operations.size(); ++i) {
    EditDrawer(operations[i], subject, Draws(key, view, kOperations + i), edits).draw();
  }
}

}  // namespace feedline
