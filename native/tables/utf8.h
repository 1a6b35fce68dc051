// Decodes UTF-8 into the layout of a Python string, so that all but a copy can be done without the GIL.

#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <span>

namespace utf8 {

struct Shape {
  size_t length = 0;    // in code points
  uint32_t widest = 0;  // the largest code point of the narrowest layout that holds the text

  size_t width() const { return widest <= 0xFF ? 1 : widest <= 0xFFFF ? 2 : 4; }
};

// Exact for valid text. The inner loop counts in bytes so that compilers vectorise it.
inline Shape measure(std::span<const uint8_t> text) {
  uint8_t top = 0;
  size_t continuations = 0;
  for (size_t start = 0; start < text.size(); start += 240) {
    uint8_t count = 0;
    for (const uint8_t byte : text.subspan(start, std::min<size_t>(240, text.size() - start))) {
      top = std::max(top, byte);
      count += (byte & 0xC0) == 0x80;
    }
    continuations += count;
  }
  return {text.size() - continuations, top < 0x80 ? 0x7Fu : top < 0xC4 ? 0xFFu : top < 0xF0 ? 0xFFFFu : 0x10FFFFu};
}

// False unless the text is valid and fills `out` exactly.
template <typename Char>
bool decode(std::span<const uint8_t> text, std::span<Char> out) {
  constexpr uint32_t kLeast[] = {0, 0, 0x80, 0x800, 0x10000};
  size_t at = 0, count = 0;
  while (at < text.size() && count < out.size()) {
    const uint8_t lead = text[at];
    if (lead < 0x80) {
      uint8_t run[16];
      uint64_t words[2];
      while (text.size() - at >= sizeof run && out.size() - count >= sizeof run) {
        std::memcpy(run, &text[at], sizeof run);
        std::memcpy(words, run, sizeof run);
        if ((words[0] | words[1]) & 0x8080808080808080) break;
        std::copy_n(run, sizeof run, &out[count]);
        at += sizeof run;
        count += sizeof run;
      }
      while (at < text.size() && count < out.size() && text[at] < 0x80) out[count++] = text[at++];
      continue;
    }
    const size_t size = lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
    if (lead < 0xC2 || lead > 0xF4 || text.size() - at < size) return false;
    uint32_t point = lead & (0x7F >> size);
    for (const uint8_t byte : text.subspan(at + 1, size - 1)) {
      if ((byte & 0xC0) != 0x80) return false;
      point = point << 6 | (byte & 0x3F);
    }
    if (point < kLeast[size] || point > 0x10FFFF || (point >= 0xD800 && point <= 0xDFFF)) return false;
    out[count++] = static_cast<Char>(point);
    at += size;
  }
  return at == text.size() && count == out.size();
}

}  // namespace utf8
