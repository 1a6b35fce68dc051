// Finds the parts of a value in Thrift's compact protocol, in which Parquet's footers are written, without decoding them.
#include <nanobind/stl/tuple.h>

#include <stdexcept>
#include <tuple>

#include "bindings.h"

namespace feedline {
namespace {

enum Type : int { kStop, kTrue, kFalse, kByte, kI16, kI32, kI64, kDouble, kBinary, kList, kSet, kMap, kStruct, kUuid };
constexpr int kMaxDepth = 64;

using Part = std::tuple<int64_t, size_t, size_t>;  // a field's number or an item's place, its start and its stop

class CompactReader {
 public:
  CompactReader(std::span<const uint8_t> data, size_t at) : data_(data) { skip(at); }

  void fields(int depth, std::vector<Part>* parts) {
    for (uint64_t number = 0; const uint8_t header = byte();) {
      if (header >> 4) {
        number += header >> 4;
      } else {
        const uint64_t zigzag = varint();
        number = zigzag >> 1 ^ -(zigzag & 1);
      }
      const size_t start = at_;
      // A field's header holds a boolean itself.
      if (const int type = header & 15; type != kTrue && type != kFalse) value(type, depth + 1);
      if (parts) parts->emplace_back(static_cast<int64_t>(number), start, at_);
    }
  }

  // Every item takes a byte at least, so a damaged count ends with the data.
  void items(int depth, std::vector<Part>* parts) {
    const uint8_t header = byte();
    const uint64_t count = header >> 4 == 15 ? varint() : header >> 4;
    for (uint64_t place = 0; place < count; ++place) {
      const size_t start = at_;
      value(header & 15, depth + 1);
      if (parts) parts->emplace_back(static_cast<int64_t>(place), start, at_);
    }
  }

 private:
  [[noreturn]] static void fail() { throw std::invalid_argument("the footer is not valid Thrift"); }

  void skip(uint64_t size) {
    if (size > data_.size() - at_) fail();
    at_ += size;
  }

  uint8_t byte() {
    skip(1);
    return data_[at_ - 1];
  }

  uint64_t varint() {
    uint64_t result = 0;
    for (int shift = 0; shift < 64; shift += 7) {
      const uint8_t next = byte();
      result |= uint64_t{next & 127u} << shift;
      if (next < 128) return result;
    }
    fail();
  }

  void pairs(int depth) {
    uint64_t count = varint();
    for (const uint8_t types = count ? byte() : 0; count; --count) {
      value(types >> 4, depth + 1);
      value(types & 15, depth + 1);
    }
  }

  void value(int type, int depth) {
    if (depth > kMaxDepth) fail();
    switch (type) {
      case kTrue: case kFalse: case kByte: return skip(1);
      case kI16: case kI32: case kI64: return static_cast<void>(varint());
      case kDouble: return skip(8);
      case kBinary: return skip(varint());
      case kList: case kSet: return items(depth, nullptr);
      case kMap: return pairs(depth);
      case kStruct: return fields(depth, nullptr);
      case kUuid: return skip(16);
      default: fail();
    }
  }

  std::span<const uint8_t> data_;
  size_t at_ = 0;
};

template <auto walk>
std::vector<Part> find_parts(const nb::bytes& data, size_t at) {
  std::vector<Part> parts;
  CompactReader reader({reinterpret_cast<const uint8_t*>(data.c_str()), data.size()}, at);
  (reader.*walk)(0, &parts);
  return parts;
}

}  // namespace

void bind_thrift(nb::module_& module) {
  module.def("thrift_fields", &find_parts<&CompactReader::fields>);
  module.def("thrift_items", &find_parts<&CompactReader::items>);
}

}  // namespace feedline
