// The operations of `augment`, and the edits that one view draws from them. Nothing here touches a pixel.
#pragma once

#include <array>
#include <vector>

#include "draws.h"
#include "warp.h"

namespace feedline {

enum class Interpolation { kNearest, kBilinear, kBicubic, kLanczos, kArea, kRandom };

inline Interpolation settled(Interpolation kind, Draws& draws) {
  if (kind != Interpolation::kRandom) return kind;
  return draws.coin() ? Interpolation::kBilinear : Interpolation::kBicubic;
}

using Colour = std::array<uint8_t, 3>;

// With the ranges that each takes.
enum class OperationKind {
  kColorJitter,     // brightness, contrast, saturation, hue
  kGrayscale,
  kSolarize,        // threshold
  kGaussianBlur,    // sigma
  kAffine,          // degrees, shift across and down as shares of the size, scale, shear across and down in degrees
  kRandAugment,     // magnitude
  kTrivialAugment,
  kErase,           // share of the area, height / width
};

// Noise is drawn from a table. A draw is one of 4,096, and those past the common values stand for the rare ones, which
// need more entries to reach far enough from the mean.
constexpr size_t kCommonValues = 3840, kRareValues = 1 << 15, kNoiseValues = kCommonValues + kRareValues;

struct Operation {
  OperationKind kind = OperationKind::kGrayscale;
  double chance = 1;
  std::array<Range, 6> ranges{};
  int count = 0;            // kGaussianBlur: taps. kRandAugment: draws.
  double deviation = 0;     // kRandAugment: of the magnitude
  bool increasing = false;  // kRandAugment: whether every edit grows stronger with the magnitude
  Colour fill{};            // where a warp leaves nothing
  // kErase: elements of the result's type, either one for each channel or kNoiseValues to draw from.
  std::vector<uint8_t> values{};
};

// With the meaning of `amount`.
enum class EditKind {
  kInvert,
  kPosterize,    // bits kept
  kSolarize,     // the lowest level that is inverted
  kSolarizeAdd,  // added to the levels under 128
  kBrightness,   // a factor, as for the next three
  kContrast,
  kSaturation,
  kSharpness,
  kAutoContrast,
  kEqualize,
  kHue,          // a share of the circle
  kGrey,
  kBlur,         // sigma
  kWarp,
  kErase,
};

struct Edit {
  EditKind kind;
  double amount = 0;
  const Operation* operation = nullptr;
  AffineMap source{};  // kWarp: from the result to the picture
  Interpolation interpolation = Interpolation::kNearest;  // kWarp: nearest, bilinear or bicubic
  Box box{};           // kErase
  uint64_t seed = 0;   // kErase
};

struct Subject {
  Size size;
  int multiple;  // it gets the edits of a picture this many times smaller, enlarged
  Interpolation interpolation;
};

// Replaces `edits` with those of view number `view` of the sample with this key.
void draw_edits(std::span<const Operation> operations, Subject subject, uint64_t key, int view,
                std::vector<Edit>& edits);

}  // namespace feedline
