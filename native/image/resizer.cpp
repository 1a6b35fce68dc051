#include "resizer.h"

#include <bit>
#include <cmath>
#include <numbers>

namespace feedline {
namespace {

// A shape weighs an input that lies `x` from an output's centre and is `pixel` wide, both in units of the wider of the
// two. The output is `output` wide.
struct Footprint {
  double pixel, output;
};

double triangle(double x, Footprint) { return std::max(0.0, 1 - std::abs(x)); }

// Keys' cubic with a = -1/2.
double cubic(double x, Footprint) {
  x = std::abs(x);
  if (x < 1) return (1.5 * x - 2.5) * x * x + 1;
  return x < 2 ? ((-0.5 * x + 2.5) * x - 4) * x + 2 : 0;
}

double lanczos(double x, Footprint) {
  const double angle = std::numbers::pi * x;
  return std::abs(x) < 1e-9 ? 1 : std::abs(x) < 3 ? 3 * std::sin(angle) * std::sin(angle / 3) / (angle * angle) : 0;
}

// How much of the input the output covers.
double overlap(double x, Footprint size) {
  return std::max(0.0, std::min(x + size.pixel / 2, size.output / 2) - std::max(x - size.pixel / 2, -size.output / 2));
}

// A radius of zero reaches the inputs that an output touches.
template <double (*kShape)(double, Footprint), int kRadius>
void smooth_filter(const Stretch& axis, Grid grid, Filter& filter, std::vector<double>& exact) {
  // On a coarser grid, the stretch starts part of the way into a pixel.
  const int edge = axis.start + grid.overhang, start = edge / grid.shrink;
  const int length = ceil_div(edge + axis.length, grid.shrink) - start;
  const double lead = static_cast<double>(edge % grid.shrink) / grid.shrink;
  const double scale = static_cast<double>(axis.length) / static_cast<double>(axis.resized) / grid.shrink;
  const double width = std::max(scale, 1.0), inverse = 1 / width;
  const double reach = kRadius ? kRadius * width : (scale + 1) / 2;
  const Footprint footprint{inverse, scale * inverse};
  const auto center = [&](int i) { return (static_cast<double>(axis.offset + i) + 0.5) * scale + lead; };
  const auto low = [&](int i) { return static_cast<int>(std::max(center(i) - reach + 0.5, 0.0)); };
  const auto high = [&](int i) { return static_cast<int>(std::min<double>(center(i) + reach + 0.5, length)); };

  int taps = 1;
  for (int i = 0; i < axis.count; ++i) taps = std::max(taps, high(i) - low(i));
  const int end = high(axis.count - 1);
  filter.begin = start + low(0);
  filter.end = start + end;
  filter.taps = round_up(taps, 2);
  // No weight reaches 2.4 / width, so each fits 16 bits. At 14 bits, thirds and fifths round as at Pillow's 22.
  filter.shift = width < 4 ? 14 : std::min(22, 13 + std::ilogb(width));
  filter.first.resize(axis.count);
  filter.weights.assign(static_cast<size_t>(axis.count) * filter.taps, 0);
  exact.resize(taps);
  for (int i = 0; i < axis.count; ++i) {
    const int from = low(i), count = high(i) - from;
    double sum = 0;
    for (int t = 0; t < count; ++t) sum += exact[t] = kShape((from + t - center(i) + 0.5) * inverse, footprint);
    // A window at the far edge starts early, so that only the tap that evens the count can lie outside the region.
    const int first = std::min(from, end - taps);
    filter.first[i] = start + first;
    int16_t* weights = &filter.weights[static_cast<size_t>(i) * filter.taps + (from - first)];
    const double unit = (1 << filter.shift) / sum;
    for (int t = 0; t < count; ++t) weights[t] = static_cast<int16_t>(exact[t] * unit + std::copysign(0.5, exact[t]));
  }
}

void make_filter(const Stretch& axis, Grid grid, Interpolation kind, Filter& filter, std::vector<double>& exact) {
  if (kind == Interpolation::kNearest || axis.resized == axis.length) return nearest_filter(axis, filter);
  if (kind == Interpolation::kBilinear) return smooth_filter<triangle, 1>(axis, grid, filter, exact);
  if (kind == Interpolation::kLanczos) return smooth_filter<lanczos, 3>(axis, grid, filter, exact);
  if (kind == Interpolation::kArea) return smooth_filter<overlap, 0>(axis, grid, filter, exact);
  smooth_filter<cubic, 2>(axis, grid, filter, exact);
}

void mirror(Filter& filter) {
  std::ranges::reverse(filter.first);
  std::ranges::reverse(filter.weights);
  for (auto at = filter.weights.begin(); at != filter.weights.end(); at += filter.taps) {
    std::reverse(at, at + filter.taps);
  }
}

}  // namespace

void nearest_filter(const Stretch& axis, Filter& filter) {
  const double scale = static_cast<double>(axis.length) / static_cast<double>(axis.resized);
  filter.taps = 2;
  filter.shift = 14;
  filter.first.resize(axis.count);
  filter.weights.assign(static_cast<size_t>(axis.count) * 2, 0);
  // Pillow steps by repeated addition, whose rounding decides which way a tie falls.
  const int64_t steps = std::min<int64_t>(axis.offset, 1 << 20);
  double at = (static_cast<double>(axis.offset - steps) + 0.5) * scale;
  for (int64_t i = 0; i < steps; ++i) at += scale;
  for (size_t i = 0; i < filter.first.size(); ++i, at += scale) {
    filter.first[i] = axis.start + std::min(static_cast<int>(at), axis.length - 1);
    filter.weights[2 * i] = 1 << 14;
  }
  filter.begin = filter.first.front();
  filter.end = filter.first.back() + 1;
}

void Resizer::start(const Format& format, const Kernels& kernels, Interpolation kind, const View& view, Grid columns,
                    Grid rows, int step) {
  kernels_ = &kernels;
  height_ = view.y.count;
  writer_.start(format, kernels, view.x.count, view.x.total());
  Filter& across = across_.filter;
  make_filter(view.x, columns, kind, across, exact_);
  make_filter(view.y, rows, kind, down_, exact_);
  if (view.flip) mirror(across);

  const size_t padded = round_up<size_t>(view.x.count, 8), channels = format.channels;
  across.first.resize(padded, across.begin);
  across.weights.resize(padded * across.taps, 0);
  across_.step = step;
  across_.channels = format.channels;
  across_.plane = writer_.interleaves() ? 0 : padded;
  kernels.prepare(across_);

  // Pillow's rule since version 13. The other order would differ from it by 0.15 levels on average.
  const int64_t lost_rows = view.y.length - view.y.resized, lost_columns = view.x.length - view.x.resized;
  down_first_ = lost_rows > 0 && lost_rows > 2 * lost_columns && kind != Interpolation::kNearest;
  row_bytes_ = round_up<size_t>(down_first_ ? static_cast<size_t>(region().width()) * step : padded * channels, 32);
  ring_mask_ = std::bit_ceil<size_t>(down_.taps) - 1;
  ring_.resize((ring_mask_ + 1) * (row_bytes_ + kRowSlack));
  blended_.resize(row_bytes_ + kRowSlack);
  resized_.resize(padded * channels + kRowSlack);
  window_.resize(down_.taps);
}

void Resizer::aim(RenderTarget target) {
  target_ = target;
  next_ = 0;
}

bool Resizer::push(int y, const uint8_t* row) {
  if (next_ == height_ || y < down_.first[next_]) return false;
  if (down_first_) {
    std::memcpy(slot(y), row, row_bytes_);
  } else {
    kernels_->resize_row(across_, row, slot(y));
  }
  while (next_ < height_ && std::min(down_.first[next_] + down_.taps, down_.end) <= y + 1) emit(next_++);
  return next_ == height_;
}

void Resizer::emit(int y) {
  const Kernels& kernels = *kernels_;
  // A tap past the region has no weight, so whatever its slot of the ring holds will do.
  for (int t = 0; t < down_.taps; ++t) window_[t] = slot(down_.first[y] + t);
  const int16_t* weights = &down_.weights[static_cast<size_t>(y) * down_.taps];
  kernels.blend_rows(window_.data(), weights, down_.taps, down_.shift, blended_.data(), row_bytes_);
  if (down_first_) kernels.resize_row(across_, blended_.data(), resized_.data());
  writer_.write(target_, y, down_first_ ? resized_.data() : blended_.data(), across_.plane);
}

}  // namespace feedline
