// PNG files become rows of a batch, with the pixels that Pillow would give. Every error is left for Pillow to find.
#pragma once

#include "png_pixels.h"

namespace feedline {

// What the caller may have to warn of.
struct PngCautions {
  PngColours colours;
  bool transparent = false, dark = false;  // see PngPixels
};

// One thread's working memory. A result never depends on what was decoded before.
class PngDecoder {
 public:
  PngDecoder(Recipes recipes, bool orient, int64_t max_pixels)
      : orient_(orient), max_pixels_(max_pixels), pipeline_(std::move(recipes)) {}

  // The upright size, unless a look at the chunks is enough to leave the file to Pillow.
  std::optional<Size> measure(Bytes file);
  // Writes all of the sample's views to `outs`. Nothing if the file is left to Pillow. Throws BadImage.
  std::optional<PngCautions> decode(Bytes file, uint64_t key, const Outputs& outs);
  // Fills `ids` with the palette indexes or the 8-bit grey of a mask that needs no turning, and returns its size.
  std::optional<Size> read_ids(Bytes file, std::vector<uint8_t>& ids);

 private:
  std::optional<PngHeader> accept(Bytes file);
  uint8_t* inflate(const PngHeader& header);
  template <class Needed, class Use>
  void for_each_row(const PngHeader& header, uint8_t* rows, Needed needed, Use use);
  void push_rows(const PngHeader& header, uint8_t* rows, Box box);

  bool orient_;
  int64_t max_pixels_;
  RowPipeline pipeline_;
  Inflater inflater_;
  PngPixels pixels_;
  Scratch<uint8_t> memory_;
};

}  // namespace feedline
