// Detects damage to cache entries, at the speed of memory. It is part of their format.
#pragma once

#include <cstdint>
#include <cstring>
#include <span>

namespace feedline {

constexpr uint64_t kOdd = 0x9E3779B97F4A7C15;

// One-to-one in each argument, so a change to a single word always changes the sum.
inline uint64_t absorb(uint64_t sum, uint64_t word) {
  sum = (sum ^ word) * kOdd;
  return sum ^ (sum >> 32);
}

inline uint64_t checksum(std::span<const char> data, uint64_t seed) {
  uint64_t sum = absorb(seed + 1, data.size());
  uint64_t lanes[4] = {1, 2, 3, 4};  // independent, so that their multiplications overlap
  for (uint64_t words[4]; data.size() >= sizeof words; data = data.subspan(sizeof words)) {
    std::memcpy(words, data.data(), sizeof words);
    for (int i = 0; i < 4; ++i) lanes[i] = absorb(lanes[i], words[i]);
  }
  for (const uint64_t lane : lanes) sum = absorb(sum, lane);
  for (const char byte : data) sum = absorb(sum, static_cast<uint8_t>(byte));
  return sum;
}

}  // namespace feedline
