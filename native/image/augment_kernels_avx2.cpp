#include "augment_loops.h"

#if defined(__x86_64__)
#include <immintrin.h>

#define AVX2 __attribute__((target("avx2")))

namespace feedline {
namespace {

// The loop, inlined where the compiler may use AVX2.
template <auto kLoop, class... Arguments>
AVX2 __attribute__((flatten)) auto widened(Arguments... arguments) {
  return kLoop(arguments...);
}

template <auto kLoop, class Result, class... Arguments>
constexpr auto widen_as(Result (*)(Arguments...)) -> Result (*)(Arguments...) {
  return widened<kLoop, Arguments...>;
}

template <auto kLoop>
constexpr auto kWide = widen_as<kLoop>(kLoop);

AVX2 inline __m128i load_half(const void* from) { return _mm_loadu_si128(static_cast<const __m128i*>(from)); }

// A shuffle looks up sixteen levels, and gives zero for a negative index. So each sixteenth of the table is held as its
// difference from the one before, and a level collects the differences up to its own within its half of the table.
AVX2 void look_up(const LevelTable& table, uint8_t* levels, size_t count) {
  __m256i parts[16];
  for (int i = 0; i < 16; ++i) {
    const __m128i before = i % 8 ? load_half(&table[16 * (i - 1)]) : _mm_setzero_si128();
    parts[i] = _mm256_broadcastsi128_si256(_mm_xor_si128(load_half(&table[16 * i]), before));
  }
  for (size_t at = 0; at < count; at += 32) {
    auto* place = reinterpret_cast<__m256i*>(levels + at);
    const __m256i in = _mm256_loadu_si256(place);
    __m256i index = _mm256_and_si256(in, _mm256_set1_epi8(127)), low = _mm256_setzero_si256(), high = low;
    for (int i = 0; i < 8; ++i, index = _mm256_sub_epi8(index, _mm256_set1_epi8(16))) {
      low = _mm256_xor_si256(low, _mm256_shuffle_epi8(parts[i], index));
      high = _mm256_xor_si256(high, _mm256_shuffle_epi8(parts[8 + i], index));
    }
    _mm256_storeu_si256(place, _mm256_blendv_epi8(low, high, in));
  }
}

// The first two and the last two of four weights, repeated: `low`'s in one half of a vector and `high`'s in the other.
struct WeightPairs {
  __m256i near, far;
};

AVX2 inline WeightPairs pair_up(const int16_t* low, const int16_t* high) {
  const __m256i both = _mm256_set_m128i(_mm_loadu_si64(high), _mm_loadu_si64(low));
  return {_mm256_shuffle_epi32(both, 0x00), _mm256_shuffle_epi32(both, 0x55)};
}

AVX2 inline __m256i weigh(__m256i near, __m256i far, WeightPairs weights) {
  return _mm256_add_epi32(_mm256_madd_epi16(near, weights.near), _mm256_madd_epi16(far, weights.far));
}

// Two points at a time, one in each half of a vector.
AVX2 void warp(WarpLine line, uint32_t* out, size_t count) {
  // Widen two pixels to 16 bits, side by side for each channel.
  const __m256i near =
      _mm256_broadcastsi128_si256(_mm_setr_epi8(0, -1, 4, -1, 1, -1, 5, -1, 2, -1, 6, -1, 3, -1, 7, -1));
  const __m256i far = _mm256_add_epi16(near, _mm256_set1_epi16(8));
  size_t i = 0;
  for (; i + 2 <= count; i += 2) {
    const WarpLine first = line;
    line.advance();
    const uint32_t *low = first.corner(), *high = line.corner();
    const WeightPairs across = pair_up(first.across(), line.across()), down = pair_up(first.down(), line.down());
    line.advance();
    __m256i rows[4];
    for (int y = 0; y < 4; ++y, low += line.stride, high += line.stride) {
      const __m256i pixels = _mm256_set_m128i(load_half(high), load_half(low));
      rows[y] = weigh(_mm256_shuffle_epi8(pixels, near), _mm256_shuffle_epi8(pixels, far), across);
    }
    // The middle 16 bits of each sum, side by side for two rows.
    const __m256i upper = _mm256_blend_epi16(_mm256_srli_epi32(rows[0], 8), _mm256_slli_epi32(rows[1], 8), 0xAA);
    const __m256i lower = _mm256_blend_epi16(_mm256_srli_epi32(rows[2], 8), _mm256_slli_epi32(rows[3], 8), 0xAA);
    const __m256i sums = _mm256_srai_epi32(weigh(upper, lower, down), 20);
    const __m128i words = _mm_packs_epi32(_mm256_castsi256_si128(sums), _mm256_extracti128_si256(sums, 1));
    _mm_storeu_si64(out + i, _mm_packus_epi16(words, words));
  }
  loops::warp(line, out + i, count - i);
}

}  // namespace

const AugmentKernels kAvx2AugmentKernels{
    look_up,           kWide<loops::grey>,       kWide<loops::blend>, kWide<loops::shift_hue>, kWide<loops::smooth>,
    kWide<loops::sum>, kWide<loops::interleave>, kWide<loops::pack>,  kWide<loops::unpack>,    warp};

}  // namespace feedline
#endif
