// The edits that give each level a new one, whatever the pixels around it.
#pragma once

#include "augment_kernels.h"
#include "canvas.h"
#include "operations.h"

namespace feedline {

// Merges such edits into one table for each channel, so that any run of them costs one pass over the picture.
class LevelTables {
 public:
  LevelTables(Canvas& canvas, const AugmentKernels& kernels) : canvas_(canvas), kernels_(kernels) {}

  // Adds `edit` if it is of that kind. `mean` is the picture's mean grey, which only contrast needs.
  bool add(const Edit& edit, int mean);
  // Applies what was added since the last call.
  void flush();

 private:
  using Histogram = std::array<uint64_t, 256>;

  void add(int channel, const LevelTable& table);
  // Of the levels that a flush would give.
  Histogram histogram(int channel) const;

  Canvas& canvas_;
  const AugmentKernels& kernels_;
  std::array<LevelTable, 3> tables_;
  std::array<bool, 3> pending_{};
};

}  // namespace feedline
