#include "png_pixels.h"

namespace feedline {
namespace {

constexpr unsigned kDarkestSixteenth = 1 << 12;

// Calls `use(i, sample)` for `count` samples of up to 8 bits, from number `first`.
template <class Use>
void for_each_sample(const uint8_t* row, size_t depth, size_t first, size_t count, Use use) {
  if (depth == 8) {
    for (size_t i = 0; i < count; ++i) use(i, row[first + i]);
    return;
  }
  const unsigned mask = (1u << depth) - 1;
  for (size_t i = 0, bit = first * depth; i < count; ++i, bit += depth) {
    use(i, row[bit / 8] >> (8 - depth - bit % 8) & mask);
  }
}

template <size_t kStep>
void keep_first_bytes(const uint8_t* __restrict in, size_t count, uint8_t* __restrict out) {
  for (size_t i = 0; i < count; ++i) out[i] = in[i * kStep];
}

// The bits that are set in byte kAt of every pixel.
template <size_t kStep, size_t kAt>
uint8_t common_bits(const uint8_t* row, size_t count) {
  uint8_t bits = 255;
  for (size_t i = 0; i < count; ++i) bits &= row[i * kStep + kAt];
  return bits;
}

bool is_deep_grey(const PngHeader& header) { return header.kind == PngKind::kGrey && header.depth == 16; }

}  // namespace

void widen_samples(const uint8_t* row, int depth, std::span<uint8_t> out) {
  for_each_sample(row, depth, 0, out.size(), [to = out.data()](size_t i, unsigned sample) { to[i] = sample; });
}

void PngPixels::start(const PngHeader& header) {
  header_ = &header;
  transparent_ = false;
  grey_bits_ = 0;
  undecided_ = header.samples % 2 == 0 || !header.transparency.empty() || is_deep_grey(header);
  if (header.kind != PngKind::kPalette) return;
  palette_.fill({0, 0, 0, 255});  // as Pillow fills a short palette
  for (size_t i = 0; i < header.palette.size(); ++i) palette_[i / 3][i % 3] = header.palette[i];
  for (size_t i = 0; i < header.transparency.size(); ++i) palette_[i][3] = header.transparency[i];
}

Pixel PngPixels::pixel() const {
  if (header_->kind == PngKind::kRgb) return Pixel::kRgb;
  return header_->kind == PngKind::kRgba || header_->kind == PngKind::kPalette ? Pixel::kRgbx : Pixel::kGrey;
}

const uint8_t* PngPixels::convert(const uint8_t* row, int left, int right) {
  const PngKind kind = header_->kind;
  const size_t depth = header_->depth, count = right - left;
  const uint8_t* in = row + header_->row_bytes(left);
  if (depth == 8 && kind != PngKind::kPalette && kind != PngKind::kGreyAlpha) return in;
  uint8_t* out = converted_.take(count * bytes_of(pixel()) + kRowSlack).data();
  if (kind == PngKind::kPalette) {
    const auto* colours = palette_.data();
    for_each_sample(row, depth, left, count, [=](size_t i, unsigned at) { std::memcpy(out + 4 * i, colours + at, 4); });
  } else if (depth < 8) {
    const unsigned unit = 255 / ((1u << depth) - 1);
    for_each_sample(row, depth, left, count, [=](size_t i, unsigned level) { out[i] = level * unit; });
  } else if (kind == PngKind::kGrey) {
    for (size_t i = 0; i < count; ++i) out[i] = ((in[2 * i] << 8 | in[2 * i + 1]) + 128u) / 257;
  } else if (kind == PngKind::kGreyAlpha) {
    (depth == 8 ? keep_first_bytes<2> : keep_first_bytes<4>)(in, count, out);
  } else {
    // Only plain grey is rounded: of all other samples, Pillow keeps the high byte.
    keep_first_bytes<2>(in, count * header_->samples, out);
  }
  return out;
}

void PngPixels::inspect(const uint8_t* row) {
  if (is_deep_grey(*header_)) {
    unsigned bits = grey_bits_;
    for (size_t i = 0, count = header_->size.width; i < count; ++i) bits |= row[2 * i] << 8 | row[2 * i + 1];
    grey_bits_ = bits;
    undecided_ = bits < kDarkestSixteenth;
  } else {
    transparent_ = has_transparent_pixel(row);
    undecided_ = !transparent_;
  }
}

bool PngPixels::has_transparent_pixel(const uint8_t* row) const {
  const size_t count = header_->size.width;
  const Bytes key = header_->transparency;
  const bool deep = header_->depth == 16;
  uint8_t found = 0;
  switch (header_->kind) {
    case PngKind::kRgba: return (deep ? common_bits<8, 6> : common_bits<4, 3>)(row, count) != 255;
    case PngKind::kGreyAlpha: return (deep ? common_bits<4, 2> : common_bits<2, 1>)(row, count) != 255;
    case PngKind::kGrey: return std::memchr(row, key[1], count) != nullptr;
    case PngKind::kRgb:
      for (size_t at = 0; at < 3 * count; at += 3) {
        found |= int{row[at] == key[1]} & (row[at + 1] == key[3]) & (row[at + 2] == key[5]);
      }
      break;
    case PngKind::kPalette:
      for_each_sample(row, header_->depth, 0, count, [&](size_t, unsigned at) { found |= ~palette_[at][3]; });
      break;
  }
  return found;
}

}  // namespace feedline
