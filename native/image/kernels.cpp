// Plain loops, shaped so that a compiler can vectorise them for any processor.
#include "kernels.h"

namespace feedline {
namespace {

uint8_t to_level(int32_t sum, int shift) { return static_cast<uint8_t>(std::clamp(sum >> shift, 0, 255)); }

template <int kStep>
void resize_pixels(const RowPass& pass, const uint8_t* row, uint8_t* out) {
  constexpr int kColours = kStep == 1 ? 1 : 3;
  const Filter& filter = pass.filter;
  const int taps = filter.taps, shift = filter.shift, channels = pass.channels;
  const size_t pixel_stride = pass.plane ? 1 : 3, channel_stride = pass.plane ? pass.plane : 1;
  const int16_t* weights = filter.weights.data();
  for (const int32_t first : filter.first) {
    const uint8_t* in = row + static_cast<size_t>(first - filter.begin) * kStep;
    int32_t sums[kColours];
    std::fill_n(sums, kColours, 1 << (shift - 1));
    for (int t = 0; t < taps; ++t, in += kStep) {
      for (int c = 0; c < kColours; ++c) sums[c] += in[c] * weights[t];
    }
    for (int c = 0; c < channels; ++c) out[c * channel_stride] = to_level(sums[kColours == 1 ? 0 : c], shift);
    weights += taps;
    out += pixel_stride;
  }
}

void resize_row(const RowPass& pass, const uint8_t* row, uint8_t* out) {
  (pass.step == 1 ? resize_pixels<1> : pass.step == 3 ? resize_pixels<3> : resize_pixels<4>)(pass, row, out);
}

void blend_rows(const uint8_t* const* rows, const int16_t* weights, int taps, int shift, uint8_t* out, size_t count) {
  for (size_t x = 0; x < count; x += 32) {
    int32_t sums[32];
    std::fill_n(sums, 32, 1 << (shift - 1));
    for (int t = 0; t < taps; ++t) {
      for (int i = 0; i < 32; ++i) sums[i] += rows[t][x + i] * weights[t];
    }
    for (int i = 0; i < 32; ++i) out[x + i] = to_level(sums[i], shift);
  }
}

void to_float(const uint8_t* in, const float* gain, const float* bias, float* out, size_t count) {
  for (size_t i = 0; i < count; ++i) out[i] = in[i] * gain[i] + bias[i];
}

}  // namespace

const Kernels& portable_kernels() {
  static constexpr Kernels kernels{
      "portable", kPortableJpegKernels, kPortableAugmentKernels, [](RowPass&) {}, resize_row, blend_rows, to_float};
  return kernels;
}

#if !defined(__x86_64__) && !defined(__aarch64__)
const Kernels* vector_kernels() { return nullptr; }
#endif

}  // namespace feedline
