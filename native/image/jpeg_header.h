// The segments of a JPEG file up to its first scan. The bytes are untrusted.
#pragma once

#include <array>
#include <optional>

#include "common.h"

namespace feedline {

namespace marker {
constexpr uint8_t kBaseline = 0xC0, kExtended = 0xC1, kProgressive = 0xC2, kHuffman = 0xC4, kArithmetic = 0xC9,
                  kArithmeticProgressive = 0xCA, kRestart0 = 0xD0, kStart = 0xD8, kEnd = 0xD9, kScan = 0xDA,
                  kQuantisation = 0xDB, kInterval = 0xDD, kJfif = 0xE0, kExif = 0xE1, kAdobe = 0xEE, kComment = 0xFE;
}

constexpr char kTruncated[] = "the JPEG is truncated: its data ends before the image does; replace or remove it";

struct HuffmanTable {
  Bytes counts;  // of codes with 1 to 16 bits; empty if the table is not defined
  Bytes symbols;
};

struct Component {
  uint8_t id, across, down, quantisation;  // `across` and `down` count its blocks in an MCU
  uint8_t dc, ac;                          // its Huffman tables, if the header is `simple`
};

// The spans point into the file.
struct JpegHeader {
  Size size;
  int orientation = 1;
  int count = 0;
  std::array<Component, 4> components{};

  // One sequential Huffman scan holds the whole image, and nothing in the header is out of the ordinary.
  bool simple = true;
  int restart_interval = 0;
  std::array<HuffmanTable, 4> dc, ac;
  std::array<Bytes, 4> quantisation;  // each with its leading byte
  bool jfif = false;
  std::optional<uint8_t> adobe_transform;
  Bytes scan;  // from the first byte of entropy-coded data to the end of the file

  // In pixels. A lone component is not interleaved, whatever its sampling factors say.
  Size mcu{8, 8};
  int mcu_columns() const { return ceil_div(size.width, mcu.width); }
  int mcu_rows() const { return ceil_div(size.height, mcu.height); }
  int blocks(int component) const { return count == 1 ? 1 : components[component].across * components[component].down; }
};

// Nothing, unless this is an 8-bit DCT JPEG of 1, 3 or 4 components whose header is whole.
std::optional<JpegHeader> parse_jpeg_header(Bytes file);

}  // namespace feedline
