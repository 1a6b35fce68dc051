#include "row_writer.h"

namespace feedline {
namespace {

template <size_t kElement>
void erase_values(const Edit& edit, const Format& format, RenderTarget target, int width) {
  const std::vector<uint8_t>& values = edit.operation->values;
  const bool noisy = values.size() == kNoiseValues * kElement;
  const size_t channels = format.channels, stride = (format.planar ? 1 : channels) * kElement;
  const Box& box = edit.box;
  // Channel by channel in either layout, so that both get the same noise.
  Draws draws(edit.seed, 0, 0);
  for (size_t c = 0; c < channels; ++c) {
    for (size_t y = box.top; y < static_cast<size_t>(box.bottom); ++y) {
      uint8_t* out = target.data + c * (format.planar ? target.plane : kElement) + (y * width + box.left) * stride;
      uint64_t bits = 0;
      for (int x = 0; x < box.width(); ++x, out += stride, bits >>= 16) {
        if (x % 4 == 0) bits = draws.bits();
        size_t index = noisy ? bits % 4096 : c;
        if (index >= kCommonValues) index = kCommonValues + draws.bits() % kRareValues;
        std::memcpy(out, &values[index * kElement], kElement);
      }
    }
  }
}

}  // namespace

void RowWriter::start(const Format& format, const Kernels& kernels, int width, int pitch) {
  format_ = &format;
  kernels_ = &kernels;
  planes_ = format.planar ? format.channels : 1;
  interleaved_ = format.channels / planes_;
  count_ = static_cast<size_t>(width) * interleaved_;
  pitch_ = static_cast<size_t>(pitch) * interleaved_;
  if (format.element != 4) return;
  gain_.resize(count_ * planes_);
  bias_.resize(count_ * planes_);
  for (int c = 0; c < format.channels; ++c) {
    for (size_t x = 0, at = format.planar ? c * count_ : c; x < static_cast<size_t>(width); ++x, at += interleaved_) {
      gain_[at] = format.gain[c];
      bias_[at] = format.bias[c];
    }
  }
}

void RowWriter::write(RenderTarget target, int y, const uint8_t* levels, size_t plane) const {
  const size_t element = format_->element;
  for (int p = 0; p < planes_; ++p) {
    const uint8_t* in = levels + p * plane;
    uint8_t* out = target.data + p * target.plane + y * pitch_ * element;
    if (element == 1) {
      std::memcpy(out, in, count_);
    } else if (element == 4) {
      kernels_->to_float(in, &gain_[p * count_], &bias_[p * count_], reinterpret_cast<float*>(out), count_);
    } else {
      for (size_t c = 0, step = interleaved_, count = count_; c < step; ++c) {
        const uint16_t* values = &format_->halves[(p + c) * 256];
        for (size_t i = c; i < count; i += step) std::memcpy(out + 2 * i, &values[in[i]], 2);
      }
    }
  }
}

void erase(const Edit& edit, const Format& format, RenderTarget target, int width) {
  const size_t element = format.element;
  (element == 1 ? erase_values<1> : element == 2 ? erase_values<2> : erase_values<4>)(edit, format, target, width);
}

}  // namespace feedline
