#if defined(__aarch64__)
#include <arm_neon.h>

#include "kernels.h"

namespace feedline {
namespace {

inline int16x8_t widen(uint8x8_t levels) { return vreinterpretq_s16_u16(vmovl_u8(levels)); }

// Shifts two vectors of sums, rounding, and saturates them to bytes. `shift` is negative.
inline uint8x8_t to_levels(int32x4_t low, int32x4_t high, int32x4_t shift) {
  return vqmovun_s16(vqmovn_high_s32(vqmovn_s32(vrshlq_s32(low, shift)), vrshlq_s32(high, shift)));
}

void prepare(RowPass& pass) {
  const Filter& filter = pass.filter;
  pass.offsets.resize(filter.first.size());
  for (size_t i = 0; i < pass.offsets.size(); ++i) {
    pass.offsets[i] = static_cast<uint32_t>(filter.first[i] - filter.begin) * pass.step;
  }
}

// A vector holds the channels of one output. kTaps is 0 for any number.
template <int kTaps>
void resize_pixels(const RowPass& pass, const uint8_t* row, uint8_t* out) {
  const int taps = kTaps ? kTaps : pass.filter.taps;
  const size_t count = pass.offsets.size(), plane = pass.plane, step = pass.step;
  const bool colour = pass.channels == 3;
  // Spreads two pixels over four bytes each. Grey serves as all three colours.
  const uint64_t first = step == 1 ? 0 : 0x020100;
  const uint8x8_t spread = vcreate_u8(first | (first + step * 0x010101) << 32);
  const uint8x16_t by_channel = {0, 4, 8, 12, 16, 20, 24, 28, 1, 5, 9, 13, 17, 21, 25, 29};
  const int32x4_t shift = vdupq_n_s32(-pass.filter.shift);
  const uint32_t* offsets = pass.offsets.data();
  const int16_t* weights = pass.filter.weights.data();
  for (size_t x = 0; x < count; x += 8) {
    int32x4_t sums[8];
#pragma GCC unroll 8
    for (int j = 0; j < 8; ++j) {
      const uint8_t* in = row + offsets[x + j];
      int32x4_t sum = vdupq_n_s32(0);
      for (int t = 0; t < taps; t += 2, in += 2 * step, weights += 2) {
        int32_t both;
        std::memcpy(&both, weights, 4);
        const int16x4_t pair = vreinterpret_s16_s32(vdup_n_s32(both));
        const int16x8_t pixels = widen(vtbl1_u8(vld1_u8(in), spread));
        sum = vmlal_high_lane_s16(vmlal_lane_s16(sum, vget_low_s16(pixels), pair, 0), pixels, pair, 1);
      }
      sums[j] = sum;
    }
    const uint8x16x2_t levels{{vcombine_u8(to_levels(sums[0], sums[1], shift), to_levels(sums[2], sums[3], shift)),
                               vcombine_u8(to_levels(sums[4], sums[5], shift), to_levels(sums[6], sums[7], shift))}};
    const uint8x16_t red_green = vqtbl2q_u8(levels, by_channel);
    const uint8x8_t red = vget_low_u8(red_green), green = vget_high_u8(red_green);
    const uint8x8_t blue = vqtbl2_u8(levels, vadd_u8(vget_low_u8(by_channel), vdup_n_u8(2)));
    if (!plane) {
      vst3_u8(out + 3 * x, (uint8x8x3_t{{red, green, blue}}));
      continue;
    }
    vst1_u8(out + x, red);
    if (colour) {
      vst1_u8(out + plane + x, green);
      vst1_u8(out + 2 * plane + x, blue);
    }
  }
}

void resize_row(const RowPass& pass, const uint8_t* row, uint8_t* out) {
  switch (pass.filter.taps) {
    case 2: return resize_pixels<2>(pass, row, out);
    case 4: return resize_pixels<4>(pass, row, out);
    case 6: return resize_pixels<6>(pass, row, out);
    default: return resize_pixels<0>(pass, row, out);
  }
}

void blend_rows(const uint8_t* const* rows, const int16_t* weights, int taps, int bits, uint8_t* out, size_t count) {
  const int32x4_t shift = vdupq_n_s32(-bits);
  for (size_t x = 0; x < count; x += 32) {
    int32x4_t low[4] = {}, high[4] = {};
    for (int t = 0; t < taps; ++t) {
#pragma GCC unroll 4
      for (int j = 0; j < 4; ++j) {
        const int16x8_t levels = widen(vld1_u8(rows[t] + x + 8 * j));
        low[j] = vmlal_n_s16(low[j], vget_low_s16(levels), weights[t]);
        high[j] = vmlal_high_n_s16(high[j], levels, weights[t]);
      }
    }
#pragma GCC unroll 4
    for (int j = 0; j < 4; ++j) vst1_u8(out + x + 8 * j, to_levels(low[j], high[j], shift));
  }
}

void to_float(const uint8_t* in, const float* gain, const float* bias, float* out, size_t count) {
  size_t i = 0;
  for (; i + 8 <= count; i += 8) {
    const uint16x8_t levels = vmovl_u8(vld1_u8(in + i));
    const float32x4_t low = vcvtq_f32_u32(vmovl_u16(vget_low_u16(levels)));
    const float32x4_t high = vcvtq_f32_u32(vmovl_high_u16(levels));
    vst1q_f32(out + i, low * vld1q_f32(gain + i) + vld1q_f32(bias + i));
    vst1q_f32(out + i + 4, high * vld1q_f32(gain + i + 4) + vld1q_f32(bias + i + 4));
  }
  for (; i < count; ++i) out[i] = in[i] * gain[i] + bias[i];
}

}  // namespace

const Kernels* vector_kernels() {
  static constexpr Kernels kernels{
      "NEON", kVectorJpegKernels, kPortableAugmentKernels, prepare, resize_row, blend_rows, to_float};
  return &kernels;
}

}  // namespace feedline
#endif
