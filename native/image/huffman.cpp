#include "huffman.h"

namespace feedline {

bool Code::load(const HuffmanTable& table) {
  source_.clear();
  quick_.fill({});
  count_ = 0;
  uint32_t bits = 0;
  for (uint8_t length = 1; length <= 16; ++length) {
    bits <<= 1;
    offset_[length] = static_cast<uint32_t>(count_) - bits;
    limit_[length] = bits + table.counts[length - 1];
    if (limit_[length] >= 1u << length) return false;  // no word may be all ones
    for (; bits < limit_[length]; ++bits, ++count_) {
      const Word word = words_[count_] = {static_cast<uint16_t>(bits), length, table.symbols[count_]};
      if (const int spare = kQuickBits - length; spare >= 0) std::fill_n(&quick_[bits << spare], 1 << spare, word);
    }
  }
  source_.assign(table.counts.begin(), table.counts.end());
  source_.insert(source_.end(), table.symbols.begin(), table.symbols.end());
  return true;
}

bool Code::is(const HuffmanTable& table) const {
  return !source_.empty() && std::ranges::equal(Bytes(source_).first(16), table.counts) &&
         std::ranges::equal(Bytes(source_).subspan(16), table.symbols);
}

bool DcCode::load(const HuffmanTable& table) {
  if (table.symbols.size() > 16 || (!code.is(table) && !code.load(table))) return false;
  by_size.fill({});
  for (const Code::Word word : code.words()) {
    if (word.symbol > 11) return false;  // no 8-bit image has such a difference
    by_size[word.symbol] = word;
  }
  added.clear();
  uint32_t next = code.first_free();
  for (uint8_t size = 0; size < kSizes; ++size) {
    if (by_size[size].length) continue;
    by_size[size] = {static_cast<uint16_t>(next++), 16, size};
    added.push_back(size);
  }
  return next < 1 << 16;
}

bool AcCode::load(const HuffmanTable& table) {
  if (code.is(table)) return true;
  if (!code.load(table)) return false;
  // A leap over n bits is its first symbol, then a leap over the bits that are left. Only a symbol's word has to lie
  // within the bits: its value may hang over.
  for (int width = 1; width <= kLeapBits; ++width) {
    uint16_t* out = &leaps[1 << width];
    for (const Code::Word word : code.words()) {
      if (word.length > width) break;
      const auto first = static_cast<uint16_t>(step(word));
      const int count = 1 << (width - word.length), left = width - (first & 0xFF);
      if (left <= 0 || first >> 8 == kEnd) {
        out = std::fill_n(out, count, first);
        continue;
      }
      const uint16_t* rest = &leaps[1 << left];
      for (int i = 0; i < 1 << left; ++i) {
        const auto both = static_cast<int16_t>((rest[i] & 0x7FFF) + first);
        out[i] = static_cast<uint16_t>(std::min<int16_t>(both, kStop << 8) | (rest[i] & 0x8000));
      }
      // The rest is the same whatever the first symbol's value.
      for (int done = 1 << left; done < count; done *= 2) std::copy_n(out, done, out + done);
      out += count;
    }
    std::fill(out, leaps.data() + (2 << width), width == kLeapBits ? kStop << 8 : 0);
  }
  return true;
}

}  // namespace feedline
