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

}  // namespace feedline
