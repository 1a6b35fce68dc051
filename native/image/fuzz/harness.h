// What the fuzz targets share.
#pragma once

#include <cstdio>
#include <cstdlib>

#include "../decoder.h"

namespace feedline {

// Larger images only make each run slower.
constexpr Limits kFuzzLimits{true, 1 << 17};

inline void expect(bool holds, const char* what) {
  if (holds) return;
  std::fprintf(stderr, "expected that %s\n", what);
  std::abort();
}

// The box, and so the splice, that an input's last bytes choose.
inline Box chosen_box(Bytes input, Size size) {
  const Bytes tail = input.last(4);
  const int left = tail[0] * size.width / 256, top = tail[1] * size.height / 256;
  return {left, top, left + 1 + tail[2] * (size.width - left) / 256, top + 1 + tail[3] * (size.height - top) / 256};
}

}  // namespace feedline
