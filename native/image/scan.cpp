#include "scan.h"

namespace feedline {
namespace {

constexpr size_t kLargestScan = size_t{1} << 28;  // bytes: a bit's position must fit an entry's 32 bits
constexpr size_t kPadding = 10 * 64 * 4 + 32;     // the longest MCU, and what a reader loads ahead

[[gnu::always_inline]] inline bool read_dc(BitReader& bits, const DcCode& dc, int& value) {
  bits.refill();
  const Code::Word word = dc.code.match(bits.window());
  // A difference whose first bit is 0 is negative.
  const uint64_t rest = bits.window() << word.length;
  const auto negative = static_cast<int>(static_cast<int64_t>(~rest) >> 63);
  value += static_cast<int>(rest >> 1 >> (63 - word.symbol)) + (negative & (1 - (1 << word.symbol)));
  bits.skip(word.length + word.symbol);
  return word.length;
}

[[gnu::always_inline]] inline bool skip_ac(BitReader& bits, const AcCode& ac) {
  for (unsigned next = 1;;) {
    // Two leaps take at most 2 * (kLeapBits + 15) bits.
    bits.refill();
    unsigned leap = ac.leap(bits.window());
    if (next + (leap >> 8) < 64) [[likely]] {
      next += leap >> 8;
      bits.skip(leap);
      leap = ac.leap(bits.window());
      if (next + (leap >> 8) < 64) [[likely]] {
        next += leap >> 8;
        bits.skip(leap);
        continue;
      }
    }
    if (next + (leap >> 8) - AcCode::kEnd < 64) [[likely]] {
      bits.skip(leap);
      return true;
    }
    // Either the word is too long for the table, or the block fills up within this leap and so has no end mark.
    do {
      bits.refill();
      const Code::Word word = ac.code.match(bits.window());
      if (!word.length) return false;
      leap = AcCode::step(word);
      bits.skip(leap);
      next += leap >> 8;
      if (next >= 64) return true;
    } while (next >= 56);
  }
}

}  // namespace

bool Scan::open(const JpegHeader& header) {
  lacks_intervals_ = false;
  if (!header.simple || header.scan.size() > kLargestScan) return false;
  components_ = header.count;
  for (int i = 0; i < components_; ++i) {
    const Component& component = header.components[i];
    if (!dc_[component.dc].load(header.dc[component.dc])) return false;
    if (!ac_[component.ac].load(header.ac[component.ac])) return false;
    parts_[i] = {&dc_[component.dc], &ac_[component.ac], header.blocks(i)};
  }
  mcus_ = header.mcu_columns() * header.mcu_rows();
  interval_ = header.restart_interval ? std::min(header.restart_interval, mcus_) : mcus_;
  return unstuff(header.scan);
}

bool Scan::unstuff(Bytes stuffed) {
  uint8_t* const start = memory_.reserve(stuffed.size() + kPadding);
  uint8_t* out = start;
  const size_t intervals = ceil_div(mcus_, interval_);
  data_ = start;
  starts_.assign(1, 0);
  for (const uint8_t *in = stuffed.data(), *end = in + stuffed.size(); in < end;) {
    const auto* mark = static_cast<const uint8_t*>(std::memchr(in, 0xFF, end - in));
    out = std::copy(in, mark ? mark : end, out);
    if (!mark) break;
    in = std::find_if(mark, end, [](uint8_t byte) { return byte != 0xFF; });
    if (in == end) break;
    const uint8_t code = *in++;
    if (code == 0) {
      if (in - mark != 2) return false;  // fill bytes may only come before a marker
      *out++ = 0xFF;
    } else if (starts_.size() == intervals || code == marker::kEnd) {
      break;
    } else if (code == marker::kRestart0 + (starts_.size() - 1) % 8) {
      starts_.push_back((out - start) * 8);
    } else {
      return false;
    }
  }
  std::memset(out, 0, kPadding);
  lacks_intervals_ = starts_.size() < intervals;
  starts_.push_back((out - start) * 8);
  return !lacks_intervals_;
}

bool Scan::walk(Place& place, int count, size_t limit) const {
  if (place.bit > limit) return false;
  BitReader bits(data_, place.bit);
  for (; count > 0; --count) {
    for (int c = 0; c < components_; ++c) {
      const Part part = parts_[c];
      int dc = place.dc[c];
      for (int block = 0; block < part.blocks; ++block) {
        if (!read_dc(bits, *part.dc, dc) || !skip_ac(bits, *part.ac)) return false;
      }
      if (dc < -kLargestDc || dc > kLargestDc) return false;
      place.dc[c] = dc;
    }
    place.bit = bits.position();
    if (place.bit > limit) return false;
  }
  return true;
}

bool Scan::walk_component(Place& place, int component, size_t& first_ac, int& first_dc) const {
  const Part part = parts_[component];
  BitReader bits(data_, place.bit);
  for (int block = 0; block < part.blocks; ++block) {
    if (!read_dc(bits, *part.dc, place.dc[component])) return false;
    if (block == 0) {
      first_ac = bits.position();
      first_dc = place.dc[component];
    }
    if (!skip_ac(bits, *part.ac)) return false;
  }
  place.bit = bits.position();
  return true;
}

}  // namespace feedline
