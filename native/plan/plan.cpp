// Keyed hashes and permutations. Every constant here is part of the stored sample order.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <stdexcept>

namespace nb = nanobind;

namespace {

template <class T>
using Vector = nb::ndarray<T, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

constexpr uint64_t kGolden = 0x9E3779B97F4A7C15;

// The SplitMix64 finaliser.
uint64_t scramble(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9;
  x = (x ^ (x >> 27)) * 0x94D049BB133111EB;
  return x ^ (x >> 31);
}

uint64_t combine(uint64_t key, uint64_t part) { return scramble(key ^ scramble(part + kGolden)); }

// A keyed bijection on the smallest power-of-two range that holds `size`.
class Feistel {
 public:
  Feistel(int64_t size, uint64_t key) {
    // Narrow halves mix slowly and reach only even permutations, so small ranges get spare bits and more rounds.
    const int bits = std::max(6, static_cast<int>(std::bit_width(static_cast<uint64_t>(size - 1))));
    rounds_ = bits <= 10 ? 24 : bits <= 16 ? 12 : 8;
    low_bits_ = bits / 2;
    high_bits_ = bits - low_bits_;
    for (int round = 0; round < rounds_; ++round) keys_[round] = combine(key, round);
  }

  int64_t operator()(int64_t value) const {
    uint64_t high = static_cast<uint64_t>(value) >> low_bits_;
    uint64_t low = static_cast<uint64_t>(value) & ((uint64_t{1} << low_bits_) - 1);
    for (int round = 0; round < rounds_; round += 2) {
      high ^= noise(low, keys_[round]) >> (64 - high_bits_);
      low ^= noise(high, keys_[round + 1]) >> (64 - low_bits_);
    }
    return static_cast<int64_t>(high << low_bits_ | low);
  }

 private:
  static uint64_t noise(uint64_t half, uint64_t key) {
    const uint64_t x = (half ^ key) * 0xBF58476D1CE4E5B9;
    return (x ^ (x >> 32)) * 0x94D049BB133111EB;
  }

  std::array<uint64_t, 24> keys_;
  int rounds_, low_bits_, high_bits_;
};

void check_position(int64_t position, int64_t size) {
  if (position < 0 || position >= size) throw std::out_of_range("a position lies outside the permutation");
}

void fold_parts(uint64_t key, Vector<uint64_t> parts) {
  uint64_t* values = parts.data();
  for (size_t i = 0, n = parts.size(); i < n; ++i) values[i] = combine(key, values[i]);
}

// Cycle walking: apply the bijection again until the value is back inside the range. Values advance in groups, so
// that the processor overlaps their multiplications instead of mispredicting each walk's end.
void permute(Vector<int64_t> positions, int64_t size, uint64_t key) {
  constexpr size_t kGroup = 256;
  const Feistel step(size, key);
  for (size_t first = 0; first < positions.size(); first += kGroup) {
    int64_t* values = positions.data() + first;
    std::array<uint16_t, kGroup> walking;
    size_t count = std::min(kGroup, positions.size() - first);
    for (size_t i = 0; i < count; ++i) {
      check_position(values[i], size);
      walking[i] = static_cast<uint16_t>(i);
    }
    while (count > 0) {
      for (size_t i = 0; i < count; ++i) values[walking[i]] = step(values[walking[i]]);
      size_t left = 0;
      for (size_t i = 0; i < count; ++i) {
        const uint16_t slot = walking[left] = walking[i];
        left += values[slot] >= size;
      }
      count = left;
    }
  }
}

void permute_each(Vector<int64_t> positions, Vector<const int64_t> sizes, Vector<const uint64_t> keys) {
  if (sizes.size() != positions.size() || keys.size() != positions.size())
    throw std::invalid_argument("each position needs one size and one key");
  for (size_t i = 0; i < positions.size(); ++i) {
    int64_t value = positions(i);
    check_position(value, sizes(i));
    const Feistel step(sizes(i), keys(i));
    do value = step(value);
    while (value >= sizes(i));
    positions(i) = value;
  }
}

}  // namespace

NB_MODULE(plan, module) {
  using namespace nb::literals;
  module.def("combine", &combine);
  module.def("fold_parts", &fold_parts, "key"_a, "parts"_a.noconvert());
  module.def("permute", &permute, "positions"_a.noconvert(), "size"_a, "key"_a);
  module.def("permute_each", &permute_each, "positions"_a.noconvert(), "sizes"_a, "keys"_a);
}
