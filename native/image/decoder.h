// JPEG files become rows of a batch, each by the cheapest path. Every path gives the same errors, and the same pixels
// unless it shrinks them.
#pragma once

#include "baseline.h"
#include "libjpeg.h"

namespace feedline {

struct Limits {
  bool orient;
  int64_t max_pixels;
};

// A copy that stops early often leaves zeros for the rest of the file, and zeros decode as blocks. A few are kept,
// since sound data that lacks its end marker may end in some.
inline Bytes without_zero_fill(Bytes file) {
  constexpr size_t kKept = 8;
  size_t end = file.size();
  while (end && !file[end - 1]) --end;
  return file.first(std::min(file.size(), end + kKept));
}

// The header of a file that is ours to decode, rather than Pillow's to decode or refuse.
std::optional<JpegHeader> accept(Bytes file, Limits limits);

struct DecodeJob {
  Bytes file;
  uint64_t key = 0;
  Outputs outs;
  Bytes entry;  // from the cache, if it has one
  bool wants_entry = false;

  std::vector<uint8_t> new_entry;  // set if one was wanted, `entry` did not serve, and the file can have one
};

// One thread's working memory. A result never depends on what was decoded before.
class Decoder {
 public:
  // A file of under `few_bytes` goes to libjpeg, if there is one, unless it has an entry, is to get one, or shrinks.
  explicit Decoder(Recipes recipes, size_t few_bytes = 0) : few_bytes_(few_bytes), pipeline_(std::move(recipes)) {}

  // False if the file is left to Pillow. Throws BadImage.
  bool decode(DecodeJob& job, Limits limits);

 private:
  bool seek(DecodeJob& job, const JpegHeader& header);
  bool decode_baseline(const JpegHeader& header);

  size_t few_bytes_;
  RowPipeline pipeline_;
  Scan scan_;
  SeekIndex index_;
  BaselineDecoder baseline_;
  std::vector<uint8_t> rows_;
};

// Whether a JPEG has the data of all its pixels, where a walk can tell.
std::optional<bool> is_whole(Bytes file, Scan& scan, SeekIndex& index);

// Sets `job.new_entry` without decoding. True if `job.entry` is good as it is.
bool index_only(DecodeJob& job, Scan& scan, SeekIndex& index);

}  // namespace feedline
