// Decoding by libjpeg-turbo.
#pragma once

#include "jpeg_header.h"
#include "row_pipeline.h"

namespace feedline {

// libjpeg-turbo's version as MMMmmmppp, or 0 in a build without it.
int libjpeg_version();

// What `decode_box` gives for such a file.
constexpr Pixel pixel_of(const JpegHeader& header) {
  return header.count == 1 ? Pixel::kGrey : header.count == 3 ? Pixel::kRgbx : Pixel::kCmyk;
}

// `box`, and the pixels around it from which its subsampled colours are interpolated.
Box with_margin(const JpegHeader& header, Box box);

// Pushes `box` of a JPEG of this size to the pipeline. Unless the data is `known_whole`, all of it is read, so that
// damage throws BadImage wherever the box lies.
void decode_box(Bytes file, const JpegHeader& header, Box box, bool known_whole, RowPipeline& pipeline,
                std::vector<uint8_t>& rows);

}  // namespace feedline
