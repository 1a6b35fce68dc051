// On Arm these are the vector kernels too, since every such processor has NEON.
#include "augment_loops.h"

#if defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace feedline {
namespace {

#if defined(__aarch64__)
void look_up(const LevelTable& table, uint8_t* levels, size_t count) {
  uint8x16x4_t quarters[4];
  for (int q = 0; q < 4; ++q) quarters[q] = vld1q_u8_x4(&table[64 * q]);
  for (size_t i = 0; i < count; i += 16) {
    uint8x16_t index = vld1q_u8(levels + i), result = index;
    for (const uint8x16x4_t& quarter : quarters) {
      result = vqtbx4q_u8(result, quarter, index);
      index = vsubq_u8(index, vdupq_n_u8(64));
    }
    vst1q_u8(levels + i, result);
  }
}
#else
void look_up(const LevelTable& table, uint8_t* __restrict levels, size_t count) {
  for (size_t i = 0; i < count; ++i) levels[i] = table[levels[i]];
}
#endif

}  // namespace

const AugmentKernels kPortableAugmentKernels{
    look_up,    loops::grey,       loops::blend, loops::shift_hue, loops::smooth,
    loops::sum, loops::interleave, loops::pack,  loops::unpack,    loops::warp};

}  // namespace feedline
