// Gathers a batch of rows from many blocks of Arrow buffers, with one release of the GIL.

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <memory>
#include <span>
#include <stdexcept>

#include "../gil.h"
#include "utf8.h"

namespace nb = nanobind;

namespace {

using Buffer = nb::ndarray<const uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Ids = nb::ndarray<const int64_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Cell = std::span<const uint8_t>;

// Data, bytes an item, offsets, bytes an offset, and a flag for each missing row. Without offsets a row is one item.
using ColumnBuffers = std::tuple<Buffer, size_t, std::optional<Buffer>, size_t, std::optional<Buffer>>;

// Piece p holds the ids from starts[p] to starts[p + 1].
struct Block {
  std::vector<int64_t> starts;
  std::vector<std::vector<ColumnBuffers>> pieces;
};

enum Mode { kNumbers, kVectors, kText, kBytes };

constexpr const char* kBlockName = "feedline.tables.Block";

[[noreturn]] void damaged() { throw std::invalid_argument("a column's offsets point outside its data"); }

template <typename T>
size_t offset_at(const Buffer& offsets, size_t row) {
  if (row >= offsets.size() / sizeof(T)) damaged();
  T value;
  std::memcpy(&value, offsets.data() + row * sizeof(T), sizeof(T));
  if (value < 0) damaged();
  return static_cast<size_t>(value);
}

// Asks for what `cell_at` reads first.
void prefetch_place(const ColumnBuffers& buffers, size_t row) {
  const auto& [data, width, offsets, offset_width, missing] = buffers;
  const Buffer& first = offsets ? *offsets : data;
  const size_t at = row * (offsets ? offset_width : width);
  if (at < first.size()) __builtin_prefetch(first.data() + at);
}

std::optional<Cell> cell_at(const ColumnBuffers& buffers, size_t row) {
  const auto& [data, width, offsets, offset_width, missing] = buffers;
  if (missing) {
    if (row >= missing->size()) damaged();
    if (missing->data()[row]) return std::nullopt;
  }
  size_t begin = row, end = row + 1;
  if (offsets) {
    const auto at = offset_width == 4 ? offset_at<int32_t> : offset_at<int64_t>;
    begin = at(*offsets, row);
    end = at(*offsets, row + 1);
  }
  if (width == 0 || begin > end || end > data.size() / width) damaged();
  return Cell(data.data() + begin * width, (end - begin) * width);
}

// Takes the page faults and cache misses now, while other threads can run.
void touch(Cell cell) {
  const volatile uint8_t* bytes = cell.data();
  for (size_t at = 0; at < cell.size(); at += 64) static_cast<void>(bytes[at]);
}

// Asks for the start of a cell that is read soon. Rows lie far apart, so the processor cannot foresee it.
void prefetch(Cell cell) {
  for (size_t at = 0; at < std::min<size_t>(cell.size(), 2048); at += 64) __builtin_prefetch(cell.data() + at);
}

template <typename Char>
bool decode_into(Cell cell, uint8_t* out, size_t length) {
  return utf8::decode(cell, std::span(reinterpret_cast<Char*>(out), length));
}

// A string's characters as Python lays them out; null if the text is not valid.
struct Decoded {
  utf8::Shape shape;
  const uint8_t* characters = nullptr;
};

// One column of one batch.
struct BatchColumn {
  std::vector<std::optional<Cell>> cells;
  std::vector<Decoded> decoded;
  std::unique_ptr<uint8_t[]> joined;
  size_t size = 0;

  void decode() {
    const auto room = [](utf8::Shape shape) { return (shape.length * shape.width() + 3) / 4 * 4; };
    decoded.resize(cells.size());
    for (size_t i = 0; i < cells.size(); ++i) {
      if (i + 2 < cells.size()) prefetch(cells[i + 2].value_or(Cell()));
      decoded[i].shape = utf8::measure(cells[i].value_or(Cell()));
      if (decoded[i].shape.widest > 0x7F) size += room(decoded[i].shape);
    }
    joined.reset(new uint8_t[size]);
    uint8_t* out = joined.get();
    for (size_t i = 0; i < cells.size(); ++i) {
      if (!cells[i]) continue;
      auto& [shape, characters] = decoded[i];
      if (shape.widest == 0x7F) {
        characters = cells[i]->data();
        continue;
      }
      const size_t width = shape.width();
      const auto into = width == 1 ? decode_into<uint8_t> : width == 2 ? decode_into<uint16_t> : decode_into<uint32_t>;
      if (into(*cells[i], out, shape.length)) characters = out;
      out += room(shape);
    }
  }

  void join() {
    for (const auto& cell : cells) size += cell ? cell->size() : 0;
    joined.reset(new uint8_t[std::max<size_t>(size, 1)]);
    uint8_t* out = joined.get();
    for (const auto& cell : cells) {
      if (cell) out = std::copy(cell->begin(), cell->end(), out);
    }
  }

  nb::object array() {
    nb::capsule owner(joined.get(), [](void* bytes) noexcept { delete[] static_cast<uint8_t*>(bytes); });
    return nb::cast(nb::ndarray<nb::numpy, uint8_t, nb::ndim<1>>(joined.release(), {size}, owner));
  }

  nb::list sizes() const {
    nb::list result;
    for (const auto& cell : cells) result.append(cell ? cell->size() : 0);
    return result;
  }

  PyObject* string(size_t row, bool text) const {
    if (!cells[row]) return Py_NewRef(Py_None);
    const char* bytes = cells[row]->empty() ? "" : reinterpret_cast<const char*>(cells[row]->data());
    const auto count = static_cast<Py_ssize_t>(cells[row]->size());
    if (!text) return PyBytes_FromStringAndSize(bytes, count);
    const auto& [shape, characters] = decoded[row];
    if (!characters) return PyUnicode_DecodeUTF8(bytes, count, nullptr);  // for its error
    PyObject* value = PyUnicode_New(static_cast<Py_ssize_t>(shape.length), shape.widest);
    if (value) std::memcpy(PyUnicode_DATA(value), characters, shape.length * shape.width());
    return value;
  }

  nb::list strings(bool text) const {
    nb::list result;
    for (size_t row = 0; row < cells.size(); ++row) {
      PyObject* value = string(row, text);
      if (!value) throw nb::python_error();
      result.append(nb::steal(value));
    }
    return result;
  }
};

// The runs between `starts` that hold any of the ids, and how many each holds. NumPy would release the GIL twice.
nb::dict count_by_run(Ids starts, Ids ids) {
  const std::span<const int64_t> edges(starts.data(), starts.size());
  std::vector<size_t> runs;
  for (const int64_t id : std::span(ids.data(), ids.size())) {
    if (edges.empty() || id < edges.front() || id >= edges.back()) throw std::out_of_range("an id is not in the data");
    runs.push_back(std::ranges::upper_bound(edges, id) - edges.begin() - 1);
  }
  std::ranges::sort(runs);
  nb::dict counts;
  for (auto run = runs.begin(), next = run; run != runs.end(); run = next) {
    next = std::find_if(run, runs.end(), [&](size_t other) { return other != *run; });
    counts[nb::int_(*run)] = nb::int_(next - run);
  }
  return counts;
}

nb::capsule make_block(std::vector<int64_t> starts, std::vector<std::vector<ColumnBuffers>> pieces) {
  if (starts.size() != pieces.size() + 1 || !std::ranges::is_sorted(starts) || starts.front() < 0) {
    throw std::invalid_argument("starts must rise, and number one more than the pieces");
  }
  auto block = std::make_unique<Block>(Block{std::move(starts), std::move(pieces)});
  nb::capsule result(block.get(), kBlockName, [](void* owned) noexcept { delete static_cast<Block*>(owned); });
  static_cast<void>(block.release());
  return result;
}

nb::list gather(const std::vector<nb::capsule>& blocks, Ids ids, const std::vector<int>& modes) {
  std::vector<std::pair<int64_t, const Block*>> homes;  // by the id at which each ends
  for (const auto& block : blocks) {
    const auto* home = static_cast<const Block*>(PyCapsule_GetPointer(block.ptr(), kBlockName));
    if (!home) throw nb::python_error();
    homes.emplace_back(home->starts.back(), home);
  }

  std::vector<BatchColumn> columns(modes.size());
  {
    feedline::ReleasedGil released;
    std::ranges::sort(homes);
    std::vector<std::pair<const std::vector<ColumnBuffers>*, size_t>> places;  // each row's piece, and its place there
    places.reserve(ids.size());
    for (const int64_t id : std::span(ids.data(), ids.size())) {
      const auto home = std::ranges::upper_bound(homes, id, {}, [](const auto& entry) { return entry.first; });
      if (home == homes.end() || id < home->second->starts.front()) throw std::out_of_range("an id is in no block");
      const auto& [starts, pieces] = *home->second;
      const size_t piece = std::ranges::upper_bound(starts, id) - starts.begin() - 1;
      places.emplace_back(&pieces[piece], id - starts[piece]);
    }
    for (size_t k = 0; k < columns.size(); ++k) {
      // A loop for each step, so that the rows' cache misses overlap.
      for (const auto& [piece, row] : places) prefetch_place(piece->at(k), row);
      columns[k].cells.reserve(places.size());
      for (const auto& [piece, row] : places) columns[k].cells.push_back(cell_at((*piece)[k], row));
      if (modes[k] == kNumbers || modes[k] == kVectors) {
        columns[k].join();
      } else if (modes[k] == kText) {
        columns[k].decode();
      } else {
        for (const auto& cell : columns[k].cells) touch(cell.value_or(Cell()));
      }
    }
  }

  nb::list result;
  for (size_t k = 0; k < columns.size(); ++k) {
    if (modes[k] == kNumbers) {
      result.append(columns[k].array());
    } else if (modes[k] == kVectors) {
      result.append(nb::make_tuple(columns[k].array(), columns[k].sizes()));
    } else {
      result.append(columns[k].strings(modes[k] == kText));
    }
  }
  return result;
}

}  // namespace

NB_MODULE(tables, module) {
  module.attr("NUMBERS") = static_cast<int>(kNumbers);
  module.attr("VECTORS") = static_cast<int>(kVectors);
  module.attr("TEXT") = static_cast<int>(kText);
  module.attr("BYTES") = static_cast<int>(kBytes);
  module.def("make_block", &make_block);
  module.def("count_by_run", &count_by_run);
  module.def("gather", &gather);
}
