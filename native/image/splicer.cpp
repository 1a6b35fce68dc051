#include "splicer.h"

#include <cstdlib>

namespace feedline {
namespace {

// libjpeg-turbo takes its fast path only while this many bytes remain, so they follow the end marker.
constexpr size_t kTail = 512 * 10;

void put_difference(BitWriter& out, const DcCode& code, int difference) {
  const int size = std::bit_width(static_cast<unsigned>(std::abs(difference)));
  const Code::Word word = code.by_size[size];
  const unsigned value = static_cast<unsigned>(difference - (difference < 0)) & ((1u << size) - 1);
  out.put(uint64_t{word.bits} << size | value, word.length + size);
}

// Copies `place`'s MCU, coding each component's first DC difference anew from the values in `last`.
bool rejoin(BitWriter& out, const Scan& scan, int components, const Place& last, Place& place) {
  for (int c = 0; c < components; ++c) {
    size_t first_ac = 0;
    int first_dc = 0;
    if (!scan.walk_component(place, c, first_ac, first_dc)) return false;
    if (place.bit > scan.end() || std::abs(place.dc[c]) > Scan::kLargestDc) return false;
    put_difference(out, *scan.parts()[c].dc, first_dc - last.dc[c]);
    out.copy(scan.data(), first_ac, place.bit);
  }
  return true;
}

uint8_t* stuff(Bytes bytes, uint8_t* out) {
  for (const uint8_t *in = bytes.data(), *end = in + bytes.size();;) {
    copy_until_ff(in, end, out);
    if (in == end) return out;
    *out++ = *in++;
    *out++ = 0;
  }
}

// Appends a segment, and fills in its length when it goes out of scope.
class Segment {
 public:
  Segment(std::vector<uint8_t>& out, uint8_t code) : out_(out), start_(out.size() + 2) { add({0xFF, code, 0, 0}); }
  ~Segment() {
    const size_t length = out_.size() - start_;
    out_[start_] = static_cast<uint8_t>(length >> 8);
    out_[start_ + 1] = static_cast<uint8_t>(length);
  }

  void add(Bytes bytes) { out_.insert(out_.end(), bytes.begin(), bytes.end()); }
  void add(std::initializer_list<int> bytes) {
    for (const int byte : bytes) out_.push_back(static_cast<uint8_t>(byte));
  }

 private:
  std::vector<uint8_t>& out_;
  size_t start_;
};

}  // namespace

Box Splicer::aligned(const JpegHeader& header, Box box) {
  const auto [width, height] = header.mcu;
  return {box.left / width * width, box.top / height * height, std::min(round_up(box.right, width), header.size.width),
          std::min(round_up(box.bottom, height), header.size.height)};
}

void Splicer::write_header(const JpegHeader& header, const Scan& scan, Size size) {
  const auto components = std::span(header.components).first(header.count);
  header_ = {0xFF, marker::kStart};
  // These two segments and the components' ids decide the colour space.
  if (header.jfif) Segment(header_, marker::kJfif).add({'J', 'F', 'I', 'F', 0, 1, 1, 0, 0, 1, 0, 1, 0, 0});
  if (header.adobe_transform) {
    Segment(header_, marker::kAdobe).add({'A', 'd', 'o', 'b', 'e', 0, 100, 0, 0, 0, 0, *header.adobe_transform});
  }
  {
    Segment tables(header_, marker::kQuantisation);
    for (const Bytes table : header.quantisation) tables.add(table);
  }
  {
    Segment frame(header_, marker::kExtended);
    frame.add({8, size.height >> 8, size.height, size.width >> 8, size.width, header.count});
    for (const Component& c : components) {
      frame.add({c.id, header.count == 1 ? 0x11 : c.across << 4 | c.down, c.quantisation});
    }
  }
  for (uint8_t slot = 0; slot < 4; ++slot) {
    if (const auto user = std::ranges::find(components, slot, &Component::dc); user != components.end()) {
      const std::vector<uint8_t>& added = scan.parts()[user - components.begin()].dc->added;
      Segment table(header_, marker::kHuffman);
      table.add({slot});
      table.add(header.dc[slot].counts.first(15));
      table.add({header.dc[slot].counts[15] + static_cast<int>(added.size())});
      table.add(header.dc[slot].symbols);
      table.add(added);
    }
    if (std::ranges::find(components, slot, &Component::ac) != components.end()) {
      Segment table(header_, marker::kHuffman);
      table.add({0x10 | slot});
      table.add(header.ac[slot].counts);
      table.add(header.ac[slot].symbols);
    }
  }
  Segment start(header_, marker::kScan);
  start.add({header.count});
  for (const Component& c : components) start.add({c.id, c.dc << 4 | c.ac});
  start.add({0, 63, 0});
}

Bytes Splicer::splice(const JpegHeader& header, const Scan& scan, const SeekIndex& index, Box box) {
  const int left = box.left / header.mcu.width, right = ceil_div(box.right, header.mcu.width);
  const int top = box.top / header.mcu.height, bottom = ceil_div(box.bottom, header.mcu.height);
  // A run is the part of a row within one restart interval. Runs never overlap, and each adds at most 4 DC words.
  const size_t runs = static_cast<size_t>(bottom - top) + ceil_div(scan.mcus(), scan.interval());
  BitWriter out(bits_.reserve(scan.end() / 8 + 16 * runs + 16));
  Place last;
  for (int row = top; row < bottom; ++row) {
    const int row_end = row * header.mcu_columns() + right;
    for (int mcu = row_end - (right - left); mcu < row_end;) {
      const int run_end = std::min(row_end, mcu - mcu % scan.interval() + scan.interval());
      Place place;
      if (!index.before(scan, mcu, place) || place.bit < last.bit) return {};
      if (!rejoin(out, scan, header.count, last, place)) return {};
      const size_t from = place.bit;
      if (mcu + 1 < run_end && !index.advance(scan, mcu + 1, run_end, place)) return {};
      out.copy(scan.data(), from, place.bit);
      last = place;
      mcu = run_end;
    }
  }
  const Bytes bits = out.finish();

  write_header(header, scan, {box.width(), box.height()});
  uint8_t* const start = file_.reserve(header_.size() + 2 * bits.size() + 2 + kTail);
  uint8_t* end = stuff(bits, std::ranges::copy(header_, start).out);
  *end++ = 0xFF;
  *end++ = marker::kEnd;
  return {start, std::fill_n(end, kTail, 0)};
}

}  // namespace feedline
