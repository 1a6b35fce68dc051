// Cuts a rectangle of MCUs out of a JPEG as a JPEG of its own, with the same coefficients.
#pragma once

#include "seek_index.h"

namespace feedline {

class Splicer {
 public:
  // The smallest box of whole MCUs that holds `box`, cut to the image.
  static Box aligned(const JpegHeader& header, Box box);

  // The file for an aligned box, valid until the next call; empty if the index does not fit the scan.
  Bytes splice(const JpegHeader& header, const Scan& scan, const SeekIndex& index, Box box);

 private:
  void write_header(const JpegHeader& header, const Scan& scan, Size size);

  std::vector<uint8_t> header_;
  Scratch bits_, file_;
};

}  // namespace feedline
