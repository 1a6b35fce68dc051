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

namespace nb = nanobind;

namespace {

using Buffer = nb::ndarray<const uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Ids = nb::ndarray<const int64_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Cell = std::span<const uint8_t>;

// Data, bytes an item, offsets, bytes an offset, and a flag for each missing row. Without offsets a row is one item.
using Leaf = std::tuple<Buffer, size_t, std::optional<Buffer>, size_t, std::optional<Buffer>>;

// Piece p holds the ids from starts[p] to starts[p + 1].
struct Block {
  std::vector<int64_t> starts;
  std::vector<std::vector<Leaf>> pieces;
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

std::optional<Cell> cell_at(const Leaf& leaf, size_t row) {
  const auto& [data, width, offsets, offset_width, missing] = leaf;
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

// One leaf of one batch.
struct Gathered {
  std::vector<std::optional<Cell>> cells;
  std::unique_ptr<uint8_t[]> joined;
  size_t size = 0;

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

  nb::list strings(bool text) const {
    nb::list result;
    for (const auto& cell : cells) {
      if (!cell) {
        result.append(nb::none());
        continue;
      }
      const char* bytes = cell->empty() ? "" : reinterpret_cast<const char*>(cell->data());
      const auto length = static_cast<Py_ssize_t>(cell->size());
      PyObject* value = text ? PyUnicode_DecodeUTF8(bytes, length, nullptr) : PyBytes_FromStringAndSize(bytes, length);
      if (!value) throw nb::python_error();
      result.append(nb::steal(value));
    }
    return result;
  }
};

nb::capsule make_block(std::vector<int64_t> starts, std::vector<std::vector<Leaf>> pieces) {
  if (starts.size() != pieces.size() + 1 || !std::ranges::is_sorted(starts) || starts.front() < 0) {
    throw std::invalid_argument("starts must rise, and number one more than the pieces");
  }
  auto block = std::make_unique<Block>(Block{std::move(starts), std::move(pieces)});
  nb::capsule result(block.get(), kBlockName, [](void* owned) noexcept { delete static_cast<Block*>(owned); });
  static_cast<void>(block.release());
  return result;
}

nb::list gather(const std::vector<nb::capsule>& blocks, Ids ids, const std::vector<int>& modes) {
  if (blocks.size() != ids.size()) throw std::invalid_argument("each id needs its block");
  std::vector<const Block*> homes;
  for (const auto& block : blocks) {
    homes.push_back(static_cast<const Block*>(PyCapsule_GetPointer(block.ptr(), kBlockName)));
    if (!homes.back()) throw nb::python_error();
  }

  std::vector<Gathered> leaves(modes.size());
  {
    nb::gil_scoped_release released;
    for (auto& leaf : leaves) leaf.cells.reserve(homes.size());
    for (size_t i = 0; i < homes.size(); ++i) {
      const auto& [starts, pieces] = *homes[i];
      const int64_t id = ids.data()[i];
      if (id < starts.front() || id >= starts.back()) throw std::out_of_range("an id lies outside its block");
      const size_t piece = std::ranges::upper_bound(starts, id) - starts.begin() - 1;
      for (size_t k = 0; k < leaves.size(); ++k) {
        leaves[k].cells.push_back(cell_at(pieces[piece].at(k), id - starts[piece]));
      }
    }
    for (size_t k = 0; k < leaves.size(); ++k) {
      if (modes[k] == kNumbers || modes[k] == kVectors) {
        leaves[k].join();
      } else {
        for (const auto& cell : leaves[k].cells) touch(cell.value_or(Cell()));
      }
    }
  }

  nb::list result;
  for (size_t k = 0; k < leaves.size(); ++k) {
    if (modes[k] == kNumbers) {
      result.append(leaves[k].array());
    } else if (modes[k] == kVectors) {
      result.append(nb::make_tuple(leaves[k].array(), leaves[k].sizes()));
    } else {
      result.append(leaves[k].strings(modes[k] == kText));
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
  module.def("gather", &gather);
}
