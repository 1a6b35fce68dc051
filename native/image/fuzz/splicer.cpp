// Any bytes as a JPEG: whatever the decoder makes of them by splicing, libjpeg makes of the file itself.
#include <string>

#include "harness.h"

using namespace feedline;

namespace {

Recipe recipe_for(uint64_t draw) {
  Recipe recipe;
  const Size size{static_cast<int>(1 + draw % 40), static_cast<int>(1 + (draw >> 8) % 40)};
  const Crop crop = (draw >> 16) % 8 ? Crop::kRandomResized : Crop::kCenter;
  const int views = 1 + (draw >> 20) % 2;
  recipe.rule = {size, crop, {0.0, 1.0}, {0.2, 5.0}, {size.width + 9, size.height + 9}, true, views};
  recipe.interpolation = static_cast<Interpolation>((draw >> 24) % 3);
  recipe.channels = (draw >> 32) % 4 ? 3 : 1;
  recipe.planar = (draw >> 36) % 2;
  recipe.kernels = (draw >> 40) % 4 && avx2_kernels() ? avx2_kernels() : &portable_kernels();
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

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const Bytes file = without_zero_fill({data, size});
  const auto header = accept(file, kFuzzLimits);
  if (!header) return 0;
  const uint64_t key = entry_key(file);
  const Recipe recipe = recipe_for(key);
  const size_t bytes = recipe.view_bytes({});
  std::vector<uint8_t> spliced(bytes * recipe.rule.views), plain(spliced.size()), rows;

  DecodeJob job{file, key, spliced, {}, true, {}};
  const std::string failure = failure_of([&] { std::make_unique<Decoder>(recipe)->decode(job, kFuzzLimits); });

  RowPipeline pipeline(recipe);
  std::vector<RenderTarget> targets;
  for (size_t at = 0; at < plain.size(); at += bytes) {
    targets.push_back({&plain[at], static_cast<ptrdiff_t>(bytes / recipe.channels)});
  }
  pipeline.start(header->size, pixel_of(*header), header->orientation, key, 0, recipe.rule.views);
  const Box box = pipeline.aim(0, targets);
  expect(failure == failure_of([&] { decode_box(file, *header, box, false, pipeline, rows); }),
         "both paths fail alike");
  expect(!failure.empty() || spliced == plain, "both paths give the same pixels");
  return 0;
}
