// Any recipe on any small picture: all kernels give the same bytes, and annotations stay inside the result.
#include <fuzzer/FuzzedDataProvider.h>

#include "../placement.h"
#include "harness.h"

using namespace feedline;

namespace {

// Within the limits that Python checks.
Operation any_operation(FuzzedDataProvider& input, const Format& format) {
  constexpr Range kFactor{0, 1000}, kShift{-1, 1}, kShear{-89, 89}, kPositive{0.001, 1000};
  const std::vector<Range> limits[] = {{kFactor, kFactor, kFactor, {-0.5, 0.5}},
                                       {},
                                       {{0, 256}},
                                       {kPositive},
                                       {{-360, 360}, kShift, kShift, kPositive, kShear, kShear},
                                       {{0, 10}},
                                       {},
                                       {{0, 1}, kPositive}};
  const int kind = input.ConsumeIntegralInRange(0, 7);
  Operation operation{static_cast<OperationKind>(kind)};
  for (size_t i = 0; const auto& [low, high] : limits[kind]) {
    // Most numbers are near 1 or 0, where results are not blank.
    const double top = input.ConsumeBool() ? high : std::min(high, 2.0), bottom = std::max(low, -top);
    const double first = input.ConsumeFloatingPointInRange(bottom, top);
    operation.ranges[i++] = {first, input.ConsumeFloatingPointInRange(first, top)};
  }
  operation.count = 1 + 2 * input.ConsumeIntegralInRange(0, operation.kind == OperationKind::kGaussianBlur ? 127 : 3);
  operation.deviation = input.ConsumeIntegralInRange(0, 5);
  operation.increasing = input.ConsumeBool();
  operation.values.assign((input.ConsumeBool() ? kNoiseValues : format.channels) * format.element, 7);
  return operation;
}

Recipe any_recipe(FuzzedDataProvider& input) {
  const auto up_to = [&](int most) { return input.ConsumeIntegralInRange(1, most); };
  Recipe recipe = recipe_for(input.ConsumeIntegral<uint64_t>());
  CropRule& rule = recipe.rule;
  rule.crop = static_cast<Crop>(up_to(5) - 1);
  rule.views = 1;
  rule.multiple = up_to(3);
  rule.turns = input.ConsumeBool();
  rule.pads = input.ConsumeBool();
  if (rule.crop == Crop::kNone && input.ConsumeBool()) {
    rule.size = {};
    if (const int unit = up_to(9) - 1) rule.fit = {up_to(64), 63 + up_to(3000), unit};
  }
  const bool resizes = rule.crop == Crop::kCenter || rule.crop == Crop::kRandom;
  if (resizes && input.ConsumeBool()) rule.resize = std::minmax({up_to(60), up_to(60)});
  if ((resizes || rule.crop == Crop::kPad) && !rule.resize.first && input.ConsumeBool()) {
    rule.size = {};
    rule.buckets = {{up_to(20), 20 + up_to(20)}, {20, 20}, {20 + up_to(20), up_to(20)}};
  }
  recipe.interpolation = static_cast<Interpolation>(up_to(6) - 1);
  recipe.element = 1 << (up_to(3) - 1);
  recipe.gain.assign(3, 0.5f), recipe.bias.assign(3, -1), recipe.halves.assign(3 * 256, 1);
  for (int count = up_to(5); --count;) recipe.operations.push_back(any_operation(input, recipe));
  return recipe;
}

std::vector<uint8_t> rendered(const Recipe& recipe, const std::vector<uint8_t>& picture, Size size, uint64_t key) {
  RowPipeline pipeline({&recipe});
  pipeline.start(size, Pixel::kRgb, 1, key);
  std::vector<uint8_t> out(recipe.bytes(pipeline.size(0)));
  pipeline.set_targets({out});
  pipeline.aim();
  pipeline.push_picture(picture.data(), 3 * size.width);
  return out;
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t length) {
  FuzzedDataProvider input(data, length);
  const auto key = input.ConsumeIntegral<uint64_t>();
  Size size{input.ConsumeIntegralInRange(1, 70), input.ConsumeIntegralInRange(1, 70)};
  Recipe recipe = any_recipe(input);
  size = {size.width * recipe.rule.multiple, size.height * recipe.rule.multiple};
  std::vector<uint8_t> picture(3 * size.width * size.height);
  for (size_t i = 0; i < picture.size(); ++i) picture[i] = static_cast<uint8_t>(scramble(key + i / (1 + key % 50)));
  failure_of([&] {
    const auto first = rendered(recipe, picture, size, key);
    recipe.kernels = &portable_kernels();
    expect(first == rendered(recipe, picture, size, key), "all kernels give the same bytes");

    const Placement placement(recipe, size, key);
    const Size result = placement.view().size();
    std::vector<int64_t> sources(static_cast<size_t>(result.width) * result.height);
    placement.find_sources(sources);
    const auto [least, most] = std::ranges::minmax(sources);
    expect(least >= -placement.has_blanks() && most < size.width * size.height, "a mask's pixels come from the mask");
    Point low{0, 0}, high{1.0 * size.width, 1.0 * size.height};
    placement.move(low, high);
    expect(low.x >= 0 && low.y >= 0 && high.x <= result.width && high.y <= result.height, "boxes are clipped");
  });
  return 0;
}
