#include "decoder.h"

namespace feedline {
namespace {

std::optional<JpegHeader> accept(Bytes file, Limits limits) {
  auto header = parse_jpeg_header(file);
  if (!header || int64_t{header->size.width} * header->size.height > limits.max_pixels) return std::nullopt;
  if (!limits.orient) header->orientation = 1;
  return header;
}

}  // namespace

std::optional<Size> jpeg_size(Bytes file, Limits limits) {
  const auto header = accept(file, limits);
  if (!header) return std::nullopt;
  return upright(header->size, header->orientation);
}

void decode_batch(const Recipe& recipe, Limits limits, std::span<Job> jobs) {
  Painter painter(recipe);
  std::vector<uint8_t> rows;
  std::vector<Target> targets(recipe.rule.views);
  for (Job& job : jobs) {
    const auto header = accept(job.file, limits);
    if (!header || !libjpeg_version()) continue;
    const size_t bytes = recipe.view_bytes(upright(header->size, header->orientation));
    if (job.out.size() != bytes * targets.size()) throw std::invalid_argument("an output has the wrong size");
    for (size_t i = 0; i < targets.size(); ++i) targets[i] = {&job.out[i * bytes], static_cast<ptrdiff_t>(bytes / recipe.channels)};
    painter.start(header->size, pixel_of(*header), header->orientation, job.key, 0, recipe.rule.views);
    try {
      decode_box(job.file, *header, painter.aim(0, targets), false, painter, rows);
      job.done = true;
    } catch (const BadImage& error) {
      job.failure = error.what();
      return;
    }
  }
}

}  // namespace feedline
