#include "augmenter.h"

#include <cmath>
#include <numeric>

#include "geometry.h"
#include "level_tables.h"

namespace feedline {
namespace {

using enum EditKind;

constexpr int kUnit = 1 << 14;  // the sum of a filter's weights
constexpr int kBorder = 3;      // a warp's taps reach two pixels past the picture, and rounding may add one

// Rounds `share(i)` so that the weights add up to kUnit, which keeps a flat area as it is.
template <class Share>
void quantize(std::span<int16_t> weights, Share share) {
  for (size_t i = 0; i < weights.size(); ++i) weights[i] = static_cast<int16_t>(std::lround(share(i) * kUnit));
  *std::ranges::max_element(weights) += kUnit - std::accumulate(weights.begin(), weights.end(), 0);
}

WarpWeights weights_of(double (*shape)(double)) {
  WarpWeights table;
  for (int i = 0; i < 256; ++i) quantize(table[i], [&](double tap) { return shape(std::abs(tap - 1 - i / 256.0)); });
  return table;
}

// Pillow warps with Keys' cubic at a = -1, which is sharper than the one with which it resizes.
const WarpWeights kBicubic =
    weights_of([](double x) { return x < 1 ? (x - 2) * x * x + 1 : ((5 - x) * x - 8) * x + 4; });
const WarpWeights kBilinear = weights_of([](double x) { return std::max(0.0, 1 - x); });

int64_t fixed(double value) { return std::llround(value * 0x1p32); }

// The index that `at` mirrors, without repeating the edge.
int reflected(int at, int length) {
  const int period = std::max(2 * length - 2, 1), place = std::abs(at) % period;
  return place < length ? place : period - place;
}

}  // namespace

void Augmenter::run(const Kernels& kernels, int turns, std::span<const Edit> edits, Canvas& canvas) {
  kernels_ = &kernels;
  if (turns) {
    const Size size = canvas.size();
    spare_.reset(turns == 2 ? size : Size{size.height, size.width}, canvas.channels());
    for (int c = 0; c < canvas.channels(); ++c) turn(canvas.plane(c), size, turns, spare_.plane(c));
    std::swap(canvas, spare_);
  }
  LevelTables tables(canvas, kernels.augment);
  for (const Edit& edit : edits) {
    int mean = 0;
    if (edit.kind == kContrast) {
      tables.flush();
      const size_t area = canvas.area();
      mean = static_cast<int>((2 * kernels.augment.sum(grey(canvas), area) + area) / (2 * area));
    }
    if (tables.add(edit, mean)) continue;
    tables.flush();
    apply(edit, canvas);
  }
  tables.flush();
}

void Augmenter::apply(const Edit& edit, Canvas& canvas) {
  const AugmentKernels& kernels = kernels_->augment;
  const auto factor = static_cast<float>(edit.amount);
  if (edit.kind == kSharpness) return sharpen(factor, canvas);
  if (edit.kind == kBlur) return blur(edit.amount, edit.operation->count, canvas);
  if (edit.kind == kWarp) return warp(edit, canvas);
  if (canvas.channels() == 1) return;
  if (edit.kind == kHue) {
    kernels.shift_hue(canvas.plane(0), canvas.plane(1), canvas.plane(2), static_cast<int>(edit.amount * 255),
                      canvas.area());
  } else if (edit.kind == kSaturation) {
    const uint8_t* base = grey(canvas);
    for (int c = 0; c < 3; ++c) kernels.blend(base, factor, canvas.plane(c), canvas.area());
  } else if (edit.kind == kGrey) {
    const uint8_t* levels = grey(canvas);
    for (int c = 0; c < 3; ++c) std::memcpy(canvas.plane(c), levels, canvas.area());
  }
}

const uint8_t* Augmenter::grey(const Canvas& canvas) {
  if (canvas.channels() == 1) return canvas.plane(0);
  spare_.reset(canvas.size(), 1);
  kernels_->augment.grey(canvas.plane(0), canvas.plane(1), canvas.plane(2), spare_.plane(0), canvas.area());
  return spare_.plane(0);
}

// The outermost pixels stay as they are.
void Augmenter::sharpen(float factor, Canvas& canvas) {
  const auto [width, height] = canvas.size();
  if (width < 3 || height < 3) return;
  spare_.reset(canvas.size(), 1);
  const size_t inner = canvas.area() - 2 * width;
  for (int c = 0; c < canvas.channels(); ++c) {
    kernels_->augment.smooth(canvas.row(c, 1) + 1, width, spare_.row(0, 1) + 1, inner - 2);
    for (int y = 1; y < height - 1; ++y) {
      for (const int x : {0, width - 1}) spare_.row(0, y)[x] = canvas.row(c, y)[x];
    }
    kernels_->augment.blend(spare_.row(0, 1), factor, canvas.row(c, 1), inner);
  }
}

// Down and then across, each by blending rows: those of the second pass are one row, shifted.
void Augmenter::blur(double sigma, int taps, Canvas& canvas) {
  const auto bell = [&](double tap) { return std::exp(-0.5 * std::pow((tap - taps / 2) / sigma, 2)); };
  double total = 0;
  for (int tap = 0; tap < taps; ++tap) total += bell(tap);
  weights_.assign(taps + 1, 0);  // kernels take an even number
  quantize(std::span(weights_).first(taps), [&](double tap) { return bell(tap) / total; });
  int reach = taps / 2;
  while (!weights_[taps / 2 - reach]) --reach;
  if (!reach) return;
  const int16_t* weights = &weights_[taps / 2 - reach];
  const int used = 2 * reach + 2;

  const auto [width, height] = canvas.size();
  const size_t padded = round_up<size_t>(width, 32);
  uint8_t* line = line_.take(padded + used).data() + reach;
  window_.resize(2 * used);
  const uint8_t **rows = window_.data(), **shifts = rows + used;
  for (int tap = 0; tap < used; ++tap) shifts[tap] = line + tap - reach;
  spare_.reset(canvas.size(), canvas.channels());
  for (int c = 0; c < canvas.channels(); ++c) {
    for (int y = 0; y < height; ++y) {
      const bool inside = y >= reach && y + reach + 1 < height;
      for (int tap = 0, at = y - reach; tap < used; ++tap, ++at) {
        rows[tap] = canvas.row(c, inside ? at : reflected(at, height));
      }
      kernels_->blend_rows(rows, weights, used, 14, line, padded);
      for (int x = 1; x <= reach; ++x) {
        const int mirror = x < width ? x : reflected(x, width);
        line[-x] = line[mirror];
        line[width - 1 + x] = line[width - 1 - mirror];
      }
      kernels_->blend_rows(shifts, weights, used, 14, spare_.row(c, y), padded);
    }
  }
  std::swap(canvas, spare_);
}

// Packs the picture inside a border that repeats its edges.
WarpLine Augmenter::surround(const Canvas& canvas) {
  const auto [width, height] = canvas.size();
  const ptrdiff_t stride = width + 2 * kBorder;
  uint32_t* pixels = packed_.take(stride * (height + 2 * kBorder)).data();
  for (int y = -kBorder; y < height + kBorder; ++y) {
    const int from = std::clamp(y, 0, height - 1);
    uint32_t* row = pixels + (y + kBorder) * stride + kBorder;
    kernels_->augment.pack(canvas.row(0, from), canvas.row(1, from), canvas.row(2, from), row, width);
    std::fill_n(row - kBorder, kBorder, row[0]);
    std::fill_n(row + width, kBorder, row[width - 1]);
  }
  return {pixels, stride, nullptr, 0, 0, 0, 0};
}

void Augmenter::warp(const Edit& edit, Canvas& canvas) {
  const Size size = canvas.size();
  const Colour fill = edit.operation->fill;
  const AffineMap& source = edit.source;
  if (edit.interpolation == Interpolation::kNearest) {
    spare_.reset(size, canvas.channels());
    for (int c = 0; c < canvas.channels(); ++c) warp_nearest(canvas.plane(c), size, source, fill[c], spare_.plane(c));
    return std::swap(canvas, spare_);
  }
  WarpLine line = surround(canvas);
  line.weights = edit.interpolation == Interpolation::kBicubic ? &kBicubic : &kBilinear;
  line.step_x = fixed(source.xx), line.step_y = fixed(source.yx);
  uint32_t* pixels = packed_line_.take(size.width).data();
  for (int y = 0; y < size.height; ++y) {
    int left = 0, right = size.width;
    while (left < right && !source.of_pixel(left, y).lies_in(size)) ++left;
    while (left < right && !source.of_pixel(right - 1, y).lies_in(size)) --right;
    std::fill_n(pixels, size.width, fill[0] | fill[1] << 8 | fill[2] << 16);
    if (left < right) {
      // The first tap's centre is 1.5 pixels back. Half of a 256th rounds to the nearest weights.
      constexpr double kToFirstTap = kBorder - 1.5 + 0.5 / 256;
      const Point start = source.of_pixel(left, y);
      line.x = fixed(start.x + kToFirstTap), line.y = fixed(start.y + kToFirstTap);
      kernels_->augment.warp(line, pixels + left, right - left);
    }
    for (int c = 0; c < canvas.channels(); ++c) kernels_->augment.unpack(pixels, c, canvas.row(c, y), size.width);
  }
}

}  // namespace feedline
