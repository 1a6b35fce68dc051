#include "geometry.h"

#include <bit>
#include <cmath>
#include <string>

namespace feedline {
namespace {

constexpr int64_t kLargestSide = 65535;

struct Extent {
  int64_t width, height;
};

std::string describe(Extent size) { return std::to_string(size.width) + " x " + std::to_string(size.height); }

// Ten tries at a box of random area and shape, then the largest central box whose shape is allowed.
Box random_box(const CropRule& rule, Size image, Draws& draws) {
  const double width = image.width, height = image.height;
  const auto [narrowest, widest] = rule.ratio;
  for (int attempt = 0; attempt < 10; ++attempt) {
    const double area = width * height * draws.within(rule.scale);
    const double ratio = std::exp(draws.between(std::log(narrowest), std::log(widest)));
    const double w = std::nearbyint(std::sqrt(area * ratio)), h = std::nearbyint(std::sqrt(area / ratio));
    if (w >= 1 && w <= width && h >= 1 && h <= height) {
      const auto top = static_cast<int>(draws.up_to(static_cast<int>(height - h)));
      const auto left = static_cast<int>(draws.up_to(static_cast<int>(width - w)));
      return {left, top, left + static_cast<int>(w), top + static_cast<int>(h)};
    }
  }
  const int w = static_cast<int>(std::clamp(std::nearbyint(height * widest), 1.0, width));
  const int h = static_cast<int>(std::clamp(std::nearbyint(width / narrowest), 1.0, height));
  const int left = (image.width - w) / 2, top = (image.height - h) / 2;
  return {left, top, left + w, top + h};
}

// The image's shape, just covering `cover`. The side that has more than it needs is rounded down.
Extent covering(Size image, Extent cover) {
  const auto [width, height] = cover;
  if (height * image.width >= width * image.height) return {height * image.width / image.height, height};
  return {width, width * image.height / image.width};
}

// The image's shape, just inside `frame`.
Extent inside(Size image, Size frame) {
  const auto scaled = [](double side, double by) { return std::max<int64_t>(1, std::nearbyint(side * by)); };
  const double width = image.width, height = image.height;
  if (width * frame.height >= height * frame.width) return {frame.width, scaled(height / width, frame.width)};
  return {scaled(width / height, frame.height), frame.height};
}

// The nearest multiples, unless their area is out of bounds. The upper bound wins where both cannot hold.
Extent fitted(Size image, const Fit& fit) {
  const double width = image.width, height = image.height, unit = fit.multiple_of;
  const double most = static_cast<double>(fit.max_pixels), least = static_cast<double>(fit.min_pixels);
  double across = std::max(std::nearbyint(width / unit), 1.0), down = std::max(std::nearbyint(height / unit), 1.0);
  const auto area = [&] { return across * down * unit * unit; };
  if (area() < least) {
    const double by = std::sqrt(least / (width * height));
    across = std::ceil(width * by / unit), down = std::ceil(height * by / unit);
  }
  if (area() > most) {
    const double by = std::sqrt(width * height / most), cells = std::floor(most / (unit * unit));
    across = std::clamp(std::floor(width / by / unit), 1.0, cells);
    down = std::clamp(std::floor(height / by / unit), 1.0, cells);
  }
  return {static_cast<int64_t>(across * unit), static_cast<int64_t>(down * unit)};
}

// The bucket that crops the least from an image that covers it. A tie goes to the squarer one.
Size nearest_bucket(std::span<const Size> buckets, Size image) {
  size_t low = 0, high = buckets.size() - 1;
  while (low < high) {
    // Two neighbours part at the geometric mean of their ratios. Squared, that compares exactly in integers.
    const size_t middle = (low + high) / 2;
    const Size tall = buckets[middle], wide = buckets[middle + 1];
    const __int128_t across = __int128_t{image.width} * image.width * tall.height * wide.height;
    const __int128_t down = __int128_t{image.height} * image.height * tall.width * wide.width;
    if (across > down || (across == down && image.width < image.height)) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return buckets[low];
}

// The whole axis becomes `resized` pixels, seen through a window of `size` from `offset`, which may be negative.
Stretch window(int length, int64_t resized, int size, int64_t offset) {
  if (resized >= size) return {0, length, resized, offset, size};
  const auto lead = static_cast<int>(-offset), count = static_cast<int>(resized);
  return {0, length, resized, 0, count, lead, size - lead - count};
}

int64_t offset_at(int64_t resized, int size, double place) {
  return static_cast<int64_t>(std::nearbyint(static_cast<double>(resized - size) * place));
}

int64_t random_offset(int64_t resized, int size, Draws& draws) {
  return resized >= size ? draws.up_to(resized - size) : -draws.up_to(size - resized);
}

Extent resized_extent(const CropRule& rule, Size image, Size size, Size cover, Draws& draws) {
  if (const auto [low, high] = rule.resize; low) {
    const int64_t side = low + draws.up_to(high - low);
    return covering(image, {side, side});
  }
  if (rule.fit.multiple_of) return fitted(image, rule.fit);
  if (rule.crop == Crop::kPad) return inside(image, size);
  if (rule.crop == Crop::kCenter || !rule.buckets.empty()) return covering(image, {cover.width, cover.height});
  return rule.crop == Crop::kNone && size.width ? Extent{size.width, size.height} : Extent{image.width, image.height};
}

View plain_view(const CropRule& rule, Size image, uint64_t key, int view) {
  Draws draws(key, view, kCropStream);
  // Drawn whether or not it is used, so that `flip` does not move the crop.
  const bool flip = draws.coin() && rule.flip;
  const int turns = rule.turns ? static_cast<int>(Draws(key, view, kTurnStream).up_to(3)) : 0;
  const auto unturned = [&](Size turned) { return turns % 2 ? Size{turned.height, turned.width} : turned; };
  Size size = unturned(rule.buckets.empty() ? rule.size : nearest_bucket(rule.buckets, image));
  const Size cover = rule.buckets.empty() ? unturned(rule.cover) : size;
  if (rule.crop == Crop::kRandomResized) {
    const Box box = random_box(rule, image, draws);
    return {{box.left, box.width(), size.width, 0, size.width},
            {box.top, box.height(), size.height, 0, size.height}, flip, turns};
  }
  const Extent resized = resized_extent(rule, image, size, cover, draws);
  if (!size.width) {
    if (resized.width > std::max<int64_t>(image.width, kLargestSide) ||
        resized.height > std::max<int64_t>(image.height, kLargestSide)) {
      throw BadImage("the image is so narrow that it would be resized to " + describe(resized) + " pixels; remove it");
    }
    size = {static_cast<int>(resized.width), static_cast<int>(resized.height)};
  }
  if ((resized.width < size.width || resized.height < size.height) && !rule.pads && rule.crop != Crop::kPad) {
    throw BadImage("the image has " + describe(resized) + " pixels" + (rule.resize.first ? " once resized" : "") +
                   ", too few for a crop of " + describe({size.width, size.height}) +
                   (turns % 2 ? " that rotate90 is to turn" : "") + "; enlarge it with resize=, pad it with fill=, or remove it");
  }
  int64_t left, top;
  if (rule.crop == Crop::kRandom) {
    top = random_offset(resized.height, size.height, draws);
    left = random_offset(resized.width, size.width, draws);
  } else {
    const Size shape = rule.resize.first ? Size{1, 1} : cover;
    const bool wide = int64_t{shape.height} * image.width >= int64_t{shape.width} * image.height;
    const double along = rule.views > 1 && rule.crop == Crop::kCenter ? view / (rule.views - 1.0) : 0.5;
    left = offset_at(resized.width, size.width, wide ? along : 0.5);
    top = offset_at(resized.height, size.height, wide ? 0.5 : along);
  }
  return {window(image.width, resized.width, size.width, left), window(image.height, resized.height, size.height, top),
          flip, turns};
}

Stretch times(const Stretch& s, int by) {
  if (int64_t{s.total()} * by >= 1 << 29) throw BadImage("the result would be too large");
  return {s.start * by, s.length * by, s.resized * by, s.offset * by, s.count * by, s.lead * by, s.trail * by};
}

}  // namespace

int most_shrink(const View& view) {
  const int64_t spare = std::min(view.x.length / view.x.resized, view.y.length / view.y.resized) / 2;
  return static_cast<int>(std::bit_floor<uint64_t>(std::clamp<int64_t>(spare, 1, 8)));
}

View choose_view(const CropRule& rule, Size image, uint64_t key, int view) {
  const int by = rule.multiple;
  if (by == 1) return plain_view(rule, image, key, view);
  if (image.width % by || image.height % by) throw BadImage("the image's size is not a multiple of its partner's");
  const View small = plain_view(rule, {image.width / by, image.height / by}, key, view);
  return {times(small.x, by), times(small.y, by), small.flip, small.turns};
}

}  // namespace feedline
