#include "png_decoder.h"

#include "png_unfilter.h"

namespace feedline {
namespace {

static_assert(kBandMargin >= kRowSlack);

// libdeflate needs all of the data and all of the rows at once. With 16-bit colour that hardly compresses, this is
// more than Pillow holds: 4 bytes for a pixel, and then its 3 levels twice or its grey level three times.
bool takes_more_memory_than_pillow(const PngHeader& header, int channels) {
  constexpr uint64_t kNegligible = 4 << 20;
  const uint64_t pixels = uint64_t{1} * header.size.width * header.size.height;
  return header.data_bytes + header.inflated_bytes() > std::max(pixels * (channels == 1 ? 7 : 10), kNegligible);
}

}  // namespace

std::optional<PngHeader> PngDecoder::accept(Bytes file) {
  const auto header = accept_png(file, orient_, max_pixels_, inflater_);
  return header && !takes_more_memory_than_pillow(*header, pipeline_.channels()) ? header : std::nullopt;
}

std::optional<Size> PngDecoder::measure(Bytes file) {
  const auto header = accept(file);
  return header ? std::optional(upright(header->size, header->orientation)) : std::nullopt;
}

std::optional<PngCautions> PngDecoder::decode(Bytes file, uint64_t key, const Outputs& outs) {
  const auto header = accept(file);
  uint8_t* rows = header ? inflate(*header) : nullptr;
  if (!rows) return std::nullopt;
  pixels_.start(*header);
  pipeline_.start(header->size, pixels_.pixel(), header->orientation, key);
  pipeline_.set_targets(outs);
  push_rows(*header, rows, pipeline_.aim());
  return PngCautions{header->colours, pixels_.is_transparent(), pixels_.is_dark()};
}

// The filtered rows, or null if they are damaged. All are checked, so that an error never depends on the crop.
uint8_t* PngDecoder::inflate(const PngHeader& header) {
  const size_t size = header.inflated_bytes(), padded = size + 2 * kBandMargin;
  Bytes rest = header.data_chunks, stream;
  const bool is_split = rest.size() > header.data_bytes + 12;
  const auto memory = memory_.take(padded + (is_split ? header.data_bytes : 0));
  const auto rows = memory.subspan(kBandMargin, size), joined = memory.subspan(padded);
  while (const auto chunk = PngChunk::take(rest)) {
    if (!chunk->is_sound()) return nullptr;
    if (is_split) {
      if (chunk->body.size() > joined.size() - stream.size()) return nullptr;  // the caller changed the file under us
      std::ranges::copy(chunk->body, joined.begin() + stream.size());
    }
    stream = is_split ? joined.first(stream.size() + chunk->body.size()) : chunk->body;
  }
  if (inflater_.inflate(stream, rows) != size) return nullptr;
  for (size_t at = 0, stride = header.stride(); at < size; at += stride) {
    if (rows[at] > kPaethFilter) return nullptr;
  }
  return rows.data();
}

// Unfilters band by band, as far as `needed()` then says, and calls `use(y, row)`.
template <class Needed, class Use>
void PngDecoder::for_each_row(const PngHeader& header, uint8_t* rows, Needed needed, Use use) {
  const size_t stride = header.stride();
  const int step = static_cast<int>(header.row_bytes(1));
  for (int y = 0;;) {
    const Size size = needed();
    if (y >= size.height) return;
    const int top = std::max(y - 1, 0), bottom = std::min(top + kBandRows, size.height);
    unfilter({rows + top * stride, stride, bottom - top, step, header.row_bytes(size.width)});
    for (; y < bottom; ++y) use(y, rows + y * stride + 1);
  }
}

// Nothing below the box or right of it is unfiltered, unless a caution may depend on it.
void PngDecoder::push_rows(const PngHeader& header, uint8_t* rows, Box box) {
  const auto needed = [&] { return pixels_.is_undecided() ? header.size : Size{box.right, box.bottom}; };
  for_each_row(header, rows, needed, [&](int y, const uint8_t* row) {
    if (pixels_.is_undecided()) pixels_.inspect(row);
    if (y >= box.top && y < box.bottom) pipeline_.push(pixels_.convert(row, box.left, box.right));
  });
}

std::optional<Size> PngDecoder::read_ids(Bytes file, std::vector<uint8_t>& ids) {
  const auto header = accept(file);
  if (!header || header->orientation != 1) return std::nullopt;
  const bool has_ids = header->kind == PngKind::kPalette || (header->kind == PngKind::kGrey && header->depth == 8);
  uint8_t* rows = has_ids ? inflate(*header) : nullptr;
  if (!rows) return std::nullopt;
  const size_t width = header->size.width;
  ids.resize(width * header->size.height);
  for_each_row(*header, rows, [&] { return header->size; }, [&](int y, const uint8_t* row) {
    widen_samples(row, header->depth, std::span(ids).subspan(y * width, width));
  });
  return header->size;
}

}  // namespace feedline
