#include "decoder.h"

namespace feedline {
namespace {

// Starting on one more box costs about as much as decoding this many pixels.
constexpr int64_t kBoxCost = 4000;

bool build(DecodeJob& job, const JpegHeader& header, Scan& scan, SeekIndex& index) {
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
  if (!header) return false;
  pipeline_.start(header->size, pixel_of(*header), header->orientation, job.key, true);
  pipeline_.set_targets(job.outs);
  if (seek(job, *header) && decode_baseline(*header)) return true;
  if (!libjpeg_version()) return false;
  decode_box(job.file, *header, pipeline_.aim(), pipeline_, rows_);
  return true;
}

// Readies an index. There is one only for a scan that has been walked to its end, now or when the entry was made, so
// damage outside the crop is never missed: such a file goes to libjpeg, which reads all of it.
bool Decoder::seek(DecodeJob& job, const JpegHeader& header) {
  const bool makes_entry = job.wants_entry && SeekIndex::deserves_entry(job.file.size());
  const bool is_small = job.file.size() < few_bytes_ && job.entry.empty() && !makes_entry && pipeline_.shrink() == 1;
  if ((is_small && libjpeg_version()) || !Planes::supports(header) || !scan_.open(header)) return false;
  const bool loaded = index_.load(job.entry, job.file, scan_, header);
  if (!loaded && makes_entry && !build(job, header, scan_, index_)) return false;
  // The entry of a flat or narrow image has room for so few places that a walk is quicker than decoding from them.
  if ((loaded || makes_entry) && index_.spacing() <= header.mcu_columns()) return true;
  return index_.build(scan_, header, job.file.size(), ceil_div(header.mcu_columns(), 8)) == SeekIndex::Walk::kWhole;
}

bool Decoder::decode_baseline(const JpegHeader& header) {
  const int views = pipeline_.views();
  int64_t apart = -kBoxCost;
  for (int i = 0; i < views; ++i) apart += pipeline_.region(i).area() + kBoxCost;
  const int group = pipeline_.aim().area() <= apart ? views : 1;
  for (int first = 0; first < views; first += group) {
    const Box box = pipeline_.aim(first, group);
    if (!baseline_.decode(header, scan_, index_, box, pipeline_.kernels().jpeg, pipeline_)) return false;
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
