// Any bytes as a JPEG: the decoder gives the pixels or the error that libjpeg-turbo does.
#include "harness.h"

using namespace feedline;

static std::string by_libjpeg(const Recipe& recipe, Bytes file, const JpegHeader& header, uint64_t key) {
  std::vector<uint8_t> out(recipe.bytes(recipe.rule.size) * recipe.rule.views), rows;
  RowPipeline pipeline({&recipe});
  pipeline.start(header.size, pixel_of(header), header.orientation, key);
  pipeline.set_targets({out});
  const std::string failure = failure_of([&] { decode_box(file, header, pipeline.aim(), pipeline, rows); });
  return failure.empty() ? std::string(out.begin(), out.end()) : failure;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const Bytes file = without_zero_fill({data, size});
  const auto header = accept(file, kFuzzLimits);
  if (!header) return 0;
  const uint64_t key = entry_key(file);
  Recipe recipe = recipe_for(key);
  // Resizing could hide a wrong level, so half of the results are the crop as it is.
  if (key >> 44 & 1) {
    const Size whole = upright(header->size, header->orientation);
    recipe.rule.crop = Crop::kCenter;
    recipe.rule.cover = whole;
    recipe.rule.size = {1 + static_cast<int>((key & 0xFFFF) % whole.width),
                        1 + static_cast<int>((key >> 48) % whole.height)};
  }
  expect(decoded(recipe, file, key) == by_libjpeg(recipe, file, *header, key), "libjpeg-turbo gives the same result");

  if (key >> 44 & 3) return 0;
  recipe.draft = true;
  recipe.rule.size = {1 + recipe.rule.size.width / 8, 1 + recipe.rule.size.height / 8};
  recipe.rule.cover = recipe.rule.size;
  const std::string draft = decoded(recipe, file, key);
  recipe.kernels = &portable_kernels();
  expect(draft == decoded(recipe, file, key), "all kernels give the same draft");
  return 0;
}
