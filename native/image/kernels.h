// The inner loops of resizing. Every set of kernels gives the same bytes.
#pragma once

#include <vector>

#include "augment_kernels.h"
#include "jpeg_kernels.h"

namespace feedline {

// Output i is the sum over t < taps of weights[i * taps + t] * input[first[i] + t], rounded and shifted right.
struct Filter {
  int taps = 0;  // even
  int shift = 0;
  int begin = 0, end = 0;  // the inputs that have any weight
  std::vector<int32_t> first;
  std::vector<int16_t> weights;
};

// How one row is resized. Its outputs are padded to a multiple of 8.
struct RowPass {
  Filter filter;
  int step = 0;      // bytes to an input pixel: 1 (grey), 3 or 4 (RGB and a spare byte)
  int channels = 0;  // of the output
  size_t plane = 0;  // bytes from one output channel to the next, or 0 to interleave three
  // Filled by `Kernels::prepare`.
  std::vector<uint32_t> offsets, lanes;
};

struct Kernels {
  const char* name;
  const JpegKernels& jpeg;
  const AugmentKernels& augment;
  void (*prepare)(RowPass& pass);
  // `row` starts at input `filter.begin`.
  void (*resize_row)(const RowPass& pass, const uint8_t* row, uint8_t* out);
  // `count` is a multiple of 32.
  void (*blend_rows)(const uint8_t* const* rows, const int16_t* weights, int taps, int shift, uint8_t* out,
                     size_t count);
  // out[i] = in[i] * gain[i] + bias[i]
  void (*to_float)(const uint8_t* in, const float* gain, const float* bias, float* out, size_t count);
};

const Kernels& portable_kernels();
// Those for AVX2 or NEON, or null where the processor has neither.
const Kernels* vector_kernels();

}  // namespace feedline
