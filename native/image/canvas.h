// A resized picture on which augmentation works.
#pragma once

#include "common.h"
#include "scratch.h"

namespace feedline {

// One dense plane of levels for each channel, each followed by at least kRowSlack bytes that mean nothing.
class Canvas {
 public:
  // The levels are then unset.
  void reset(Size size, int channels) {
    size_ = size;
    channels_ = channels;
    stride_ = round_up(area(), kRowSlack) + kRowSlack;
    data_ = memory_.take(stride_ * channels).data();
  }

  Size size() const { return size_; }
  int channels() const { return channels_; }
  size_t area() const { return static_cast<size_t>(size_.width) * size_.height; }
  // Bytes from one plane to the next.
  size_t stride() const { return stride_; }
  // A grey plane serves as all three colours.
  uint8_t* plane(int channel) const { return data_ + (channels_ == 1 ? 0 : channel * stride_); }
  uint8_t* row(int channel, int y) const { return plane(channel) + static_cast<size_t>(y) * size_.width; }

 private:
  Size size_;
  int channels_ = 0;
  size_t stride_ = 0;
  uint8_t* data_ = nullptr;
  Scratch<uint8_t> memory_;
};

}  // namespace feedline
