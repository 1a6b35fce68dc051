#include "kernels.h"

#if defined(__x86_64__)
#include <immintrin.h>

#define AVX2 __attribute__((target("avx2")))

namespace feedline {
namespace {

AVX2 inline __m256i load(const void* from) { return _mm256_loadu_si256(static_cast<const __m256i*>(from)); }
AVX2 inline __m128i load_half(const void* from) { return _mm_loadu_si128(static_cast<const __m128i*>(from)); }
AVX2 inline void store(void* to, __m256i value) { _mm256_storeu_si256(static_cast<__m256i*>(to), value); }

// Shifts four vectors of sums and saturates them to bytes, in order within each half.
AVX2 inline __m256i to_levels(const __m256i (&sums)[4], __m256i shift) {
  return _mm256_packus_epi16(_mm256_packs_epi32(_mm256_srav_epi32(sums[0], shift), _mm256_srav_epi32(sums[1], shift)),
                             _mm256_packs_epi32(_mm256_srav_epi32(sums[2], shift), _mm256_srav_epi32(sums[3], shift)));
}

// A vector holds the channels of outputs j and j + 4 of a group of 8. `lanes` has each pair of weights in that shape.
AVX2 void prepare(RowPass& pass) {
  const Filter& filter = pass.filter;
  const size_t count = filter.first.size(), taps = filter.taps;
  pass.offsets.resize(count);
  pass.lanes.resize(count * taps * 2);
  for (size_t i = 0; i < count; ++i) {
    pass.offsets[i] = static_cast<uint32_t>(filter.first[i] - filter.begin) * pass.step;
  }
  uint32_t* lanes = pass.lanes.data();
  for (size_t group = 0; group < count; group += 8) {
    for (size_t j = group; j < group + 4; ++j) {
      for (size_t t = 0; t < taps; t += 2, lanes += 8) {
        int32_t low, high;
        std::memcpy(&low, &filter.weights[j * taps + t], 4);
        std::memcpy(&high, &filter.weights[(j + 4) * taps + t], 4);
        store(lanes, _mm256_set_m128i(_mm_set1_epi32(high), _mm_set1_epi32(low)));
      }
    }
  }
}

// Widens pixels `at` and `at + 1` to 16 bits, side by side for each colour. Grey serves as all three.
AVX2 inline __m256i pair_shuffle(int step, int at) {
  const int red = static_cast<int>(0x80008000u | ((at + 1) * step) << 16 | at * step), next = step == 1 ? 0 : 0x10001;
  return _mm256_broadcastsi128_si256(_mm_setr_epi32(red, red + next, red + 2 * next, -1));
}

// kPairs is half the taps, or 0 for any number.
template <int kPairs>
AVX2 void resize_pixels(const RowPass& pass, const uint8_t* row, uint8_t* out) {
  const int pairs = kPairs ? kPairs : pass.filter.taps / 2;
  const size_t count = pass.offsets.size(), plane = pass.plane, step = pass.step;
  const bool colour = pass.channels == 3;
  const __m256i near = pair_shuffle(pass.step, 0), far = pair_shuffle(pass.step, 2);
  const __m256i half = _mm256_set1_epi32(1 << (pass.filter.shift - 1)), shift = _mm256_set1_epi32(pass.filter.shift);
  const __m256i order = _mm256_broadcastsi128_si256(
      plane ? _mm_setr_epi8(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15)
            : _mm_setr_epi8(0, 1, 2, 4, 5, 6, 8, 9, 10, 12, 13, 14, 3, 7, 11, 15));
  const __m256i merge = plane ? _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7) : _mm256_setr_epi32(0, 1, 2, 4, 5, 6, 3, 7);
  const uint32_t *offsets = pass.offsets.data(), *lanes = pass.lanes.data();
  for (size_t x = 0; x < count; x += 8) {
    __m256i sums[4];
#pragma GCC unroll 4
    for (int j = 0; j < 4; ++j) {
      const uint8_t *low = row + offsets[x + j], *high = row + offsets[x + j + 4];
      __m256i sum = half;
      for (int pair = 0; pair < pairs; pair += 2, low += 4 * step, high += 4 * step) {
        const __m256i pixels = _mm256_set_m128i(load_half(high), load_half(low));
        sum = _mm256_add_epi32(sum, _mm256_madd_epi16(_mm256_shuffle_epi8(pixels, near), load(lanes)));
        lanes += 8;
        if (pair + 1 == pairs) break;
        sum = _mm256_add_epi32(sum, _mm256_madd_epi16(_mm256_shuffle_epi8(pixels, far), load(lanes)));
        lanes += 8;
      }
      sums[j] = sum;
    }
    const __m256i levels = _mm256_permutevar8x32_epi32(_mm256_shuffle_epi8(to_levels(sums, shift), order), merge);
    if (!plane) {
      store(out + 3 * x, levels);
      continue;
    }
    const __m128i red_green = _mm256_castsi256_si128(levels);
    _mm_storeu_si64(out + x, red_green);
    if (colour) {
      _mm_storeh_pi(reinterpret_cast<__m64*>(out + plane + x), _mm_castsi128_ps(red_green));
      _mm_storeu_si64(out + 2 * plane + x, _mm256_extracti128_si256(levels, 1));
    }
  }
}

void resize_row(const RowPass& pass, const uint8_t* row, uint8_t* out) {
  switch (pass.filter.taps) {
    case 2: return resize_pixels<1>(pass, row, out);
    case 4: return resize_pixels<2>(pass, row, out);
    case 6: return resize_pixels<3>(pass, row, out);
    case 8: return resize_pixels<4>(pass, row, out);
    default: return resize_pixels<0>(pass, row, out);
  }
}

template <int kTaps>
AVX2 void blend(const uint8_t* const* __restrict rows, const int16_t* __restrict weights, int any_taps, int bits,
                uint8_t* __restrict out, size_t count) {
  const int taps = kTaps ? kTaps : any_taps;
  const __m256i zero = _mm256_setzero_si256();
  const __m256i half = _mm256_set1_epi32(1 << (bits - 1)), shift = _mm256_set1_epi32(bits);
  for (size_t x = 0; x < count; x += 32) {
    __m256i sums[4] = {half, half, half, half};
    for (int t = 0; t < taps; t += 2) {
      int32_t both;
      std::memcpy(&both, weights + t, 4);
      const __m256i pair = _mm256_set1_epi32(both), upper = load(rows[t] + x), lower = load(rows[t + 1] + x);
      const __m256i left = _mm256_unpacklo_epi8(upper, lower), right = _mm256_unpackhi_epi8(upper, lower);
      sums[0] = _mm256_add_epi32(sums[0], _mm256_madd_epi16(_mm256_unpacklo_epi8(left, zero), pair));
      sums[1] = _mm256_add_epi32(sums[1], _mm256_madd_epi16(_mm256_unpackhi_epi8(left, zero), pair));
      sums[2] = _mm256_add_epi32(sums[2], _mm256_madd_epi16(_mm256_unpacklo_epi8(right, zero), pair));
      sums[3] = _mm256_add_epi32(sums[3], _mm256_madd_epi16(_mm256_unpackhi_epi8(right, zero), pair));
    }
    store(out + x, to_levels(sums, shift));
  }
}

void blend_rows(const uint8_t* const* rows, const int16_t* weights, int taps, int shift, uint8_t* out, size_t count) {
  (taps == 2 ? blend<2> : taps == 4 ? blend<4> : blend<0>)(rows, weights, taps, shift, out, count);
}

AVX2 void to_float(const uint8_t* in, const float* gain, const float* bias, float* out, size_t count) {
  size_t i = 0;
  for (; i + 8 <= count; i += 8) {
    const __m256 levels = _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_loadu_si64(in + i)));
    const __m256 scaled = _mm256_mul_ps(levels, _mm256_loadu_ps(gain + i));
    _mm256_storeu_ps(out + i, _mm256_add_ps(scaled, _mm256_loadu_ps(bias + i)));
  }
  for (; i < count; ++i) out[i] = in[i] * gain[i] + bias[i];
}

}  // namespace

const Kernels* vector_kernels() {
  static constexpr Kernels kernels{
      "AVX2", kVectorJpegKernels, kAvx2AugmentKernels, prepare, resize_row, blend_rows, to_float};
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi2") ? &kernels : nullptr;
}

}  // namespace feedline
#endif
