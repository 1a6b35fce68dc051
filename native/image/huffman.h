// Tables for stepping over Huffman-coded blocks without decoding them.
#pragma once

#include <vector>

#include "jpeg_header.h"

namespace feedline {

// A canonical code, as a JPEG file defines it.
class Code {
 public:
  struct Word {
    uint16_t bits;
    uint8_t length, symbol;  // a length of 0 is no word
  };

  // False where libjpeg would refuse the table.
  bool load(const HuffmanTable& table);
  // Whether this is the table that was last loaded, successfully.
  bool is(const HuffmanTable& table) const;
  // In order of length.
  std::span<const Word> words() const { return {words_.data(), count_}; }

  // The word at the top of `window`.
  Word match(uint64_t window) const {
    const auto top = static_cast<uint32_t>(window >> 48);
    if (const Word word = quick_[top >> (16 - kQuickBits)]; word.length) return word;
    for (int length = kQuickBits + 1; length <= 16; ++length) {
      const uint32_t bits = top >> (16 - length);
      if (bits < limit_[length]) return words_[bits + offset_[length]];
    }
    return {};
  }

  // The first 16-bit word that the code leaves free.
  uint32_t first_free() const { return limit_[16]; }

 private:
  static constexpr int kQuickBits = 9;

  std::array<Word, 1 << kQuickBits> quick_;
  std::array<Word, 256> words_;
  std::array<uint32_t, 17> limit_, offset_;  // by length: one past its last word, and from a word to its number
  size_t count_ = 0;
  std::vector<uint8_t> source_;
};

// The code of DC differences, with every size of difference that a splice can need.
struct DcCode {
  static constexpr int kSizes = 15;

  Code code;
  std::array<Code::Word, kSizes> by_size;
  std::vector<uint8_t> added;  // sizes that the file's table lacks, as 16-bit words after its own

  bool load(const HuffmanTable& table);
};

// The code of AC coefficients, and a table that steps over all the symbols that start in the next kLeapBits bits.
struct AcCode {
  static constexpr int kLeapBits = 11;
  // A leap's low byte counts its bits. Its high byte counts coefficients, up to kStop, plus kEnd at an end of block.
  static constexpr unsigned kStop = 64, kEnd = 128;

  Code code;
  // The table for n bits starts at 2^n. The shorter ones only serve to build the last.
  std::array<uint16_t, 2 << kLeapBits> leaps;

  bool load(const HuffmanTable& table);
  unsigned leap(uint64_t window) const { return leaps[(1 << kLeapBits) + (window >> (64 - kLeapBits))]; }

  // The leap over one symbol and its value.
  static unsigned step(Code::Word word) {
    const unsigned run = word.symbol >> 4, size = word.symbol & 15;
    return (size || run == 15 ? run + 1 : kEnd) << 8 | (word.length + size);
  }
};

}  // namespace feedline
