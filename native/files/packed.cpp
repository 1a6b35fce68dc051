// An append-only hash table in one file: a table of chain heads, then records that each point to an earlier one.
// A record is written before the head that points to it, so readers need no lock and a killed writer harms nothing.
#include <algorithm>
#include <optional>

#include "bindings.h"
#include "checksum.h"
#include "posix.h"

namespace feedline {
namespace {

constexpr int kBucketBits = 19;
constexpr int64_t kTableBytes = sizeof(int64_t) << kBucketBits;

struct Record {
  uint64_t key;
  int64_t previous;
  int64_t size;
  uint64_t checksum;
};

int64_t head_of(uint64_t key) { return (key * kOdd >> (64 - kBucketBits)) * sizeof(int64_t); }

std::optional<std::string> find(int fd, int64_t end, uint64_t key) {
  int64_t at;
  if (read_at(fd, bytes_of(at), head_of(key))) return {};
  Record record;
  // Chains only run backwards, so even a damaged one ends.
  for (int64_t before = INT64_MAX; at >= kTableBytes && at < before; before = at, at = record.previous) {
    if (read_at(fd, bytes_of(record), at)) return {};
    if (record.key != key) continue;
    if (record.size < 0 || record.size > end - at) return {};
    std::string data(record.size, '\0');
    if (read_at(fd, data, at + sizeof record) || checksum(data, key) != record.checksum) return {};
    return data;
  }
  return {};
}

int append(int fd, int64_t at, uint64_t key, std::span<const char> data) {
  Record record{key, 0, static_cast<int64_t>(data.size()), checksum(data, key)};
  if (read_at(fd, bytes_of(record.previous), head_of(key)) || record.previous >= at) record.previous = 0;
  if (const int error = write_at(fd, bytes_of(record), at)) return error;
  if (const int error = write_at(fd, data, at + sizeof record)) return error;
  return write_at(fd, bytes_of(at), head_of(key));
}

nb::list packed_get(int fd, Array<uint64_t> keys) {
  std::vector<std::optional<std::string>> found(keys.size());
  {
    nb::gil_scoped_release released;
    const int64_t end = size_of(fd);
    for (size_t i = 0; i < found.size(); ++i) found[i] = find(fd, end, keys(i));
  }
  nb::list result;
  for (const auto& data : found) result.append(data ? nb::object(nb::bytes(data->data(), data->size())) : nb::none());
  return result;
}

void packed_put(int fd, Array<uint64_t> keys, const std::vector<nb::bytes>& blobs) {
  if (keys.size() != blobs.size()) throw nb::value_error("each blob needs a key");
  std::vector<std::span<const char>> spans;
  for (const nb::bytes& blob : blobs) spans.emplace_back(blob.c_str(), blob.size());
  int error = 0;
  {
    nb::gil_scoped_release released;
    int64_t at = std::max(size_of(fd), kTableBytes);
    for (size_t i = 0; i < spans.size() && !error; ++i) {
      error = append(fd, at, keys(i), spans[i]);
      at += sizeof(Record) + spans[i].size();
    }
  }
  if (error) raise_os_error(error);
}

}  // namespace

void bind_packed(nb::module_& module) {
  module.attr("PACKED_TABLE_BYTES") = kTableBytes;
  module.attr("PACKED_RECORD_BYTES") = sizeof(Record);
  module.def("packed_get", &packed_get);
  module.def("packed_put", &packed_put);
}

}  // namespace feedline
