#include "level_tables.h"

#include <numeric>
#include <optional>

namespace feedline {
namespace {

using enum EditKind;
using Counts = std::span<const uint64_t, 256>;

// Rounds down, as Pillow does.
template <class Function>
LevelTable tabulate(Function level_of) {
  LevelTable table;
  for (int i = 0; i < 256; ++i) table[i] = static_cast<uint8_t>(std::clamp(static_cast<int>(level_of(i)), 0, 255));
  return table;
}

LevelTable unchanged() { return tabulate([](int i) { return i; }); }

std::optional<LevelTable> table_for_all_channels(const Edit& edit, int mean) {
  const double amount = edit.amount;
  const auto factor = static_cast<float>(amount);
  switch (edit.kind) {
    case kInvert: return tabulate([](int i) { return 255 - i; });
    case kPosterize: return tabulate([&](int i) { return i & 0xFF00 >> static_cast<int>(amount); });
    case kSolarize: return tabulate([&](int i) { return i < amount ? i : 255 - i; });
    case kSolarizeAdd: return tabulate([&](int i) { return i < 128 ? i + amount : i; });
    case kBrightness: return tabulate([&](int i) { return factor * i; });
    case kContrast: return tabulate([&](int i) { return mean + factor * (i - mean); });
    default: return std::nullopt;
  }
}

// The lowest and the highest level that occur.
std::pair<int, int> extremes(Counts counts) {
  int low = 0, high = 255;
  while (!counts[low]) ++low;
  while (!counts[high]) --high;
  return {low, high};
}

LevelTable stretching(Counts counts) {
  const auto [low, high] = extremes(counts);
  if (low == high) return unchanged();
  const double gain = 255.0 / (high - low), bias = -low * gain;
  return tabulate([&](int i) { return i * gain + bias; });
}

// Each level becomes the share of the pixels that are darker, among those under the brightest.
LevelTable equalizing(Counts counts) {
  const uint64_t unit = std::accumulate(counts.begin(), counts.begin() + extremes(counts).second, uint64_t{0}) / 255;
  if (!unit) return unchanged();
  uint64_t darker = unit / 2;
  return tabulate([&](int i) { return std::min<uint64_t>(std::exchange(darker, darker + counts[i]) / unit, 255); });
}

}  // namespace

bool LevelTables::add(const Edit& edit, int mean) {
  const auto table = table_for_all_channels(edit, mean);
  if (!table && edit.kind != kAutoContrast && edit.kind != kEqualize) return false;
  for (int c = 0; c < canvas_.channels(); ++c) {
    add(c, table ? *table : (edit.kind == kEqualize ? equalizing : stretching)(histogram(c)));
  }
  return true;
}

void LevelTables::add(int channel, const LevelTable& table) {
  if (!std::exchange(pending_[channel], true)) tables_[channel] = unchanged();
  for (uint8_t& level : tables_[channel]) level = table[level];
}

void LevelTables::flush() {
  for (int c = 0; c < canvas_.channels(); ++c) {
    if (!std::exchange(pending_[c], false) || tables_[c] == unchanged()) continue;
    kernels_.look_up(tables_[c], canvas_.plane(c), round_up<size_t>(canvas_.area(), 32));
  }
}

LevelTables::Histogram LevelTables::histogram(int channel) const {
  // Neighbours often have one level, and would wait for each other on one counter.
  std::array<Histogram, 4> parts{};
  const uint8_t* levels = canvas_.plane(channel);
  const size_t area = canvas_.area();
  size_t at = 0;
  for (; at + 4 <= area; at += 4) {
    for (size_t i = 0; i < 4; ++i) ++parts[i][levels[at + i]];
  }
  for (; at < area; ++at) ++parts[0][levels[at]];
  Histogram counts{};
  for (int i = 0; i < 256; ++i) {
    counts[pending_[channel] ? tables_[channel][i] : i] += parts[0][i] + parts[1][i] + parts[2][i] + parts[3][i];
  }
  return counts;
}

}  // namespace feedline
