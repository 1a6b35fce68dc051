// The planners that take a decision for each item, and the loops that fill packed rows. Plans are a stored format, so
// every tie is broken by position, never by the standard library's choice.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <numeric>
#include <optional>
#include <set>
#include <span>
#include <stdexcept>
#include <tuple>
#include <utility>
#include <vector>

#include "../gil.h"

namespace nb = nanobind;

namespace {

using Sizes = std::span<const int64_t>;
using Items = std::span<int64_t>;  // indices into Sizes

void sort_largest_first(Sizes sizes, Items items) {
  std::sort(items.begin(), items.end(),
            [&](int64_t a, int64_t b) { return sizes[a] != sizes[b] ? sizes[a] > sizes[b] : a < b; });
}

// Best-fit decreasing: each item, largest first, joins the fullest row that has room for it.
void best_fit(Sizes sizes, int64_t capacity, std::span<int64_t> rows) {
  std::vector<int64_t> items(sizes.size());
  std::iota(items.begin(), items.end(), 0);
  sort_largest_first(sizes, items);

  std::set<std::pair<int64_t, int64_t>> open;  // (room, row)
  int64_t opened = 0;
  for (int64_t item : items) {
    auto tightest = open.lower_bound({sizes[item], 0});
    auto [room, row] = tightest == open.end() ? std::pair{capacity, opened++} : open.extract(tightest).value();
    rows[item] = row;
    if (room > sizes[item]) open.emplace(room - sizes[item], row);
  }

  // Rows are numbered by their first item, so that they follow the stored order.
  std::vector<int64_t> numbers(opened, -1);
  int64_t next = 0;
  for (int64_t& row : rows) {
    if (numbers[row] < 0) numbers[row] = next++;
    row = numbers[row];
  }
}

// Swaps the pair of items that best closes the gap between two sorted sides, and says whether there was one.
bool narrow_gap(Sizes sizes, Items left, Items right, int64_t& gap) {
  int64_t best = gap;
  size_t from_left = 0, from_right = 0;
  for (size_t i = 0, j = 0; i < left.size() && j < right.size();) {
    int64_t after = gap - 2 * (sizes[left[i]] - sizes[right[j]]);
    if (std::abs(after) < std::abs(best)) best = after, from_left = i, from_right = j;
    ++(after < 0 ? i : j);
  }
  if (best == gap) return false;
  std::swap(left[from_left], right[from_right]);
  sort_largest_first(sizes, left);
  sort_largest_first(sizes, right);
  gap = best;
  return true;
}

// Reorders sorted items into two halves of nearly equal size, and each half likewise.
void halve(Sizes sizes, Items items) {
  constexpr int kSwaps = 4;
  if (items.size() < 3) return;
  std::vector<int64_t> left, right;
  int64_t gap = 0;
  for (int64_t item : items) {
    (gap <= 0 ? left : right).push_back(item);
    gap += gap <= 0 ? sizes[item] : -sizes[item];
  }
  for (int swaps = 0; swaps < kSwaps && narrow_gap(sizes, left, right, gap);) ++swaps;
  std::copy(right.begin(), right.end(), std::copy(left.begin(), left.end(), items.begin()));
  halve(sizes, items.first(left.size()));
  halve(sizes, items.last(right.size()));
}

using Input = nb::ndarray<const int64_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Output = nb::ndarray<int64_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

// Positive sizes make every half smaller than its whole, which ends the recursion of `halve`.
Sizes checked(const Input& input, const Output& out, int64_t largest) {
  Sizes sizes{input.data(), input.size()};
  if (out.size() != sizes.size()) throw std::invalid_argument("out must be as long as sizes");
  if (std::any_of(sizes.begin(), sizes.end(), [&](int64_t size) { return size < 1 || size > largest; }))
    throw std::invalid_argument("a size is out of range");
  return sizes;
}

template <typename Array>
auto part(const Array& array, int64_t start, int64_t count) {
  std::span whole{array.data(), array.size()};
  if (start < 0 || count < 0 || start > std::ssize(whole) - count) throw std::out_of_range("a piece is out of range");
  return whole.subspan(start, count);
}

// Releases the GIL only for long work, since getting it back from a busy trainer takes milliseconds.
class Unlocked {
 public:
  explicit Unlocked(size_t tokens) {
    if (tokens >= 1 << 16) released_.emplace();
  }

 private:
  std::optional<feedline::ReleasedGil> released_;
};

void place_tokens(Input tokens, Input places, Input counts, Output out) {
  if (places.size() != counts.size()) throw std::invalid_argument("each piece needs a place and a count");
  const Unlocked unlocked(tokens.size());
  int64_t start = 0;
  for (size_t i = 0; i < places.size(); start += counts(i++))
    std::ranges::copy(part(tokens, start, counts(i)), part(out, places(i), counts(i)).begin());
}

// The pieces come in the order of their places, and every row has one, so a run of padding lies in one row.
void number_tokens(Input places, Input counts, Input segments, Output positions, Output segment_ids) {
  if (places.size() != counts.size() || places.size() != segments.size())
    throw std::invalid_argument("each piece needs a place, a count and a segment");
  const Unlocked unlocked(positions.size());
  int64_t written = 0;
  const auto pad_until = [&](int64_t place) {
    auto padding = part(positions, written, place - written);
    std::iota(padding.begin(), padding.end(), int64_t{0});
    std::ranges::fill(part(segment_ids, written, place - written), 0);
  };
  for (size_t i = 0; i < places.size(); ++i) {
    pad_until(places(i));
    auto numbered = part(positions, places(i), counts(i));
    std::iota(numbered.begin(), numbered.end(), int64_t{0});
    std::ranges::fill(part(segment_ids, places(i), counts(i)), segments(i));
    written = places(i) + counts(i);
  }
  pad_until(static_cast<int64_t>(positions.size()));
}

// The pieces' places, and then their counts.
nb::bytes cut_spans(const std::vector<std::tuple<Input, int64_t, int64_t, int64_t>>& spans) {
  std::vector<int64_t> places, counts;
  for (auto [input, start, stop, place] : spans) {
    const Sizes bounds{input.data(), input.size()};
    for (auto end = std::ranges::upper_bound(bounds, start); start < stop; ++end) {
      if (end == bounds.end()) throw std::out_of_range("a span is out of range");
      places.push_back(place);
      counts.push_back(std::min(*end, stop) - start);
      start += counts.back();
      place += counts.back();
    }
  }
  places.insert(places.end(), counts.begin(), counts.end());
  return nb::bytes(places.data(), places.size() * sizeof(int64_t));
}

using Bytes = nb::ndarray<const uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using OutputBytes = nb::ndarray<uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

template <typename Narrow>
void widen(std::span<const uint8_t> from, std::span<uint8_t> to) {
  for (size_t i = 0; i < to.size() / sizeof(int64_t); ++i) {
    Narrow narrow;
    std::memcpy(&narrow, from.data() + i * sizeof narrow, sizeof narrow);
    const int64_t wide = narrow;
    std::memcpy(to.data() + i * sizeof wide, &wide, sizeof wide);
  }
}

void copy_spans(const std::vector<std::tuple<Bytes, int64_t, int64_t, int64_t, int64_t>>& spans, int64_t width,
                OutputBytes out) {
  const Unlocked unlocked(out.size() / sizeof(int64_t));
  for (const auto& [bytes, tokens, start, stop, place] : spans) {
    const int64_t stored = static_cast<int64_t>(bytes.size()) / std::max(tokens, int64_t{1});
    const auto from = part(bytes, start * stored, (stop - start) * stored);
    const auto to = part(out, place * width, (stop - start) * width);
    if (stored == width)
      std::ranges::copy(from, to.begin());
    else if (width == 8 && stored == 2)
      widen<uint16_t>(from, to);
    else if (width == 8 && stored == 4)
      widen<uint32_t>(from, to);
    else
      throw std::invalid_argument("a span's tokens have another width");
  }
}

}  // namespace

NB_MODULE(pack, m) {
  m.def(
      "best_fit",
      [](Input input, int64_t capacity, Output out) {
        Sizes sizes = checked(input, out, capacity);
        feedline::ReleasedGil unlocked;
        best_fit(sizes, capacity, {out.data(), out.size()});
      },
      nb::arg("sizes"), nb::arg("capacity"), nb::arg("out").noconvert());

  // This keeps the GIL: a call takes microseconds.
  m.def(
      "balanced_order",
      [](Input input, Output out) {
        Sizes sizes = checked(input, out, INT64_MAX / 4);
        Items items{out.data(), out.size()};
        std::iota(items.begin(), items.end(), 0);
        sort_largest_first(sizes, items);
        halve(sizes, items);
      },
      nb::arg("sizes"), nb::arg("out").noconvert());
  m.def("place_tokens", place_tokens, nb::arg("tokens"), nb::arg("places"), nb::arg("counts"),
        nb::arg("out").noconvert());
  m.def("cut_spans", cut_spans, nb::arg("spans"));
  m.def("copy_spans", copy_spans, nb::arg("spans"), nb::arg("width"), nb::arg("out").noconvert());
  m.def("number_tokens", number_tokens, nb::arg("places"), nb::arg("counts"), nb::arg("segments"),
        nb::arg("positions").noconvert(), nb::arg("segment_ids").noconvert());
}
