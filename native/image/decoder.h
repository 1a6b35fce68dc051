// A batch of JPEG files becomes rows of a batch.
#pragma once

#include <string>

#include "libjpeg.h"

namespace feedline {

struct Limits {
  bool orient;
  int64_t max_pixels;
};

struct Job {
  Bytes file;
  uint64_t key;
  std::span<uint8_t> out;  // all of the sample's views

  bool done = false;  // else, unless it has failed, the file is left to Pillow
  std::string failure;
};

// The upright size of a file that `decode_batch` will take on. Throws BadImage if it is over the limit.
std::optional<Size> jpeg_size(Bytes file, Limits limits);

// Stops at a job that fails.
void decode_batch(const Recipe& recipe, Limits limits, std::span<Job> jobs);

}  // namespace feedline
