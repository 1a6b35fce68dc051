#include "decoder.h"

namespace feedline {
namespace {

// Walking a scan costs about a quarter of decoding it, so without an entry a splice pays only up to this share.
constexpr double kLargestShareToWalk = 0.7;
// Starting one more splice costs about as much as decoding this many pixels.
constexpr int64_t kSpliceCost = 4000;

Box spliced_box(const JpegHeader& header, Box box) { return Splicer::aligned(header, with_margin(header, box)); }

bool build(DecodeJob& job, const JpegHeader& header, const Scan& scan, SeekIndex& index) {
  if (index.build(scan, header, job.file.size()) != SeekIndex::Walk::kWhole) return false;
  if (job.wants_entry && SeekIndex::deserves_entry(job.file.size())) job.new_entry = index.entry(job.file);
  return true;
}

}  // namespace

std::optional<JpegHeader> accept(Bytes file, Limits limits) {
  auto header = parse_jpeg_header(file);
  if (!header || int64_t{header->size.width} * header->size.height > limits.max_pixels) return std::nullopt;
  if (!limits.orient) header->orientation = 1;
  return header;
}

bool Decoder::decode(DecodeJob& job, Limits limits) {
  job.file = without_zero_fill(job.file);
  const auto header = accept(job.file, limits);
  if (!header || !libjpeg_version()) return false;
  const int views = recipe_.rule.views;
  const size_t bytes = recipe_.view_bytes(upright(header->size, header->orientation));
  if (job.out.size() != bytes * views) throw std::invalid_argument("an output has the wrong size");
  for (int i = 0; i < views; ++i) targets_[i] = {&job.out[i * bytes], static_cast<ptrdiff_t>(bytes / recipe_.channels)};
  pipeline_.start(header->size, pixel_of(*header), header->orientation, job.key, 0, views);

  const int64_t together = spliced_box(*header, pipeline_.aim(0, targets_)).area();
  int64_t apart = -kSpliceCost;
  for (int i = 0; i < views; ++i) apart += spliced_box(*header, pipeline_.region(i)).area() + kSpliceCost;
  const double share = static_cast<double>(std::min(together, apart)) / header->size.width / header->size.height;

  if (seek(job, *header, share <= kLargestShareToWalk)) {
    const int group = together <= apart ? views : 1;
    int done = 0;
    while (done < views && decode_spliced(*header, done, group)) done += group;
    if (done == views) return true;
  }
  decode_box(job.file, *header, pipeline_.aim(0, targets_), false, pipeline_, rows_);
  return true;
}

// Readies an index. There is one only for a scan that has been walked to its end, now or when the entry was made, so
// damage outside the crop is never missed: such a file takes the plain path, which reads all of it.
bool Decoder::seek(DecodeJob& job, const JpegHeader& header, bool pays) {
  const bool walks = pays || job.wants_entry;
  if ((!walks && job.entry.empty()) || !scan_.open(header)) return false;
  return index_.load(job.entry, job.file, scan_, header) || (walks && build(job, header, scan_, index_));
}

bool Decoder::decode_spliced(const JpegHeader& header, int first_view, int views) {
  const Box box = pipeline_.aim(first_view, std::span(targets_).subspan(first_view, views));
  const Box cut = spliced_box(header, box);
  const Bytes file = splicer_.splice(header, scan_, index_, cut);
  if (file.empty()) return false;
  JpegHeader small = header;
  small.size = {cut.width(), cut.height()};
  try {
    const Box within{box.left - cut.left, box.top - cut.top, box.right - cut.left, box.bottom - cut.top};
    decode_box(file, small, within, true, pipeline_, rows_);
  } catch (const BadImage&) {
    return false;  // only the file itself may be found at fault
  }
  return true;
}

std::optional<bool> is_whole(Bytes file, Scan& scan, SeekIndex& index) {
  file = without_zero_fill(file);
  const auto header = parse_jpeg_header(file);
  if (!header) return std::nullopt;
  if (!scan.open(*header)) return scan.lacks_intervals() ? std::optional(false) : std::nullopt;
  const SeekIndex::Walk walk = index.build(scan, *header, file.size());
  return walk == SeekIndex::Walk::kOdd ? std::nullopt : std::optional(walk == SeekIndex::Walk::kWhole);
}

bool index_only(DecodeJob& job, Scan& scan, SeekIndex& index) {
  job.file = without_zero_fill(job.file);
  const auto header = parse_jpeg_header(job.file);
  if (!header || !scan.open(*header)) return false;
  if (index.load(job.entry, job.file, scan, *header)) return true;
  build(job, *header, scan, index);
  return false;
}

}  // namespace feedline
