// What the fuzz targets share.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <string>

#include "../decoder.h"

namespace feedline {

// Larger images only make each run slower.
constexpr Limits kFuzzLimits{true, 1 << 17};

inline void expect(bool holds, const char* what) {
  if (holds) return;
  std::fprintf(stderr, "expected that %s\n", what);
  std::abort();
}

inline Recipe recipe_for(uint64_t draw) {
  Recipe recipe;
  const Size size{static_cast<int>(1 + draw % 40), static_cast<int>(1 + (draw >> 8) % 40)};
  const Crop crop = (draw >> 16) % 8 ? Crop::kRandomResized : Crop::kCenter;
  const int views = 1 + (draw >> 20) % 2;
  recipe.rule = {size, crop, {0.0, 1.0}, {0.2, 5.0}, {size.width + 9, size.height + 9}, true, views};
  recipe.interpolation = static_cast<Interpolation>((draw >> 24) % 3);
  recipe.channels = (draw >> 32) % 4 ? 3 : 1;
  recipe.planar = (draw >> 36) % 2;
  recipe.kernels = (draw >> 40) % 4 && vector_kernels() ? vector_kernels() : &portable_kernels();
  return recipe;
}

template <class Work>
std::string failure_of(Work work) {
  try {
    work();
  } catch (const BadImage& error) {
    return error.what();
  }
  return "";
}

// All views of a file, or the cause of its failure.
inline std::string decoded(const Recipe& recipe, Bytes file, uint64_t key, Bytes entry = {}) {
  std::vector<uint8_t> out(recipe.bytes(recipe.rule.size) * recipe.rule.views);
  DecodeJob job{file, key, {out}, entry, false, {}};
  const auto decoder = std::make_unique<Decoder>(Recipes{&recipe});
  const std::string failure = failure_of([&] { decoder->decode(job, kFuzzLimits); });
  return failure.empty() ? std::string(out.begin(), out.end()) : failure;
}

}  // namespace feedline
