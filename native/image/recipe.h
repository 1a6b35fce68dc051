// What is to be made of each image, and where it goes.
#pragma once

#include <vector>

#include "geometry.h"
#include "kernels.h"
#include "operations.h"

namespace feedline {

// How levels are stored.
struct Format {
  int channels = 3;                // or 1
  bool planar = true;              // CHW rather than HWC
  size_t element = 1;              // bytes to a value: uint8, float16 or float32
  std::vector<float> gain, bias;   // float32: for each channel
  std::vector<uint16_t> halves;    // float16: the 256 values of each channel

  size_t bytes(Size size) const { return static_cast<size_t>(size.width) * size.height * channels * element; }
};

struct Recipe : Format {
  CropRule rule;
  Interpolation interpolation = Interpolation::kBilinear;
  const Kernels* kernels = nullptr;
  bool draft = false;  // a JPEG may shrink while it is decoded
  Colour fill{};       // of padding
  std::vector<Operation> operations;
  uint64_t salt = 0;   // tells apart the draws of recipes that share a sample

  View view(Size image, uint64_t key, int number) const { return choose_view(rule, image, key ^ salt, number); }
  Interpolation filter(uint64_t key, int number) const {
    Draws draws(key ^ salt, number, kFilterStream);
    return settled(interpolation, draws);
  }
  // `size` is the view's.
  void edits(Size size, uint64_t key, int number, std::vector<Edit>& out) const {
    draw_edits(operations, {size, rule.multiple, interpolation}, key ^ salt, number, out);
  }
};

// The memory of one view. Its rows are contiguous.
struct RenderTarget {
  uint8_t* data;
  ptrdiff_t plane;  // bytes from one channel to the next, if planar
};

}  // namespace feedline
