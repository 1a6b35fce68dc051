// An append-only hash table in one file: tables of chain heads, and records that each point to an earlier one.
// A record is written before the head that points to it, so readers need no lock and a killed writer harms nothing.
// When the newest table fills, one 8 times as large is appended; nothing is ever moved.
#include <algorithm>
#include <optional>

#include "bindings.h"
#include "checksum.h"
#include "posix.h"

namespace feedline {
namespace {

constexpr int kMaxTables = 7;
constexpr int64_t kRecordsPerHead = 4;

struct TableHeader {
  int64_t tables[kMaxTables];  // offsets; 0 where there is none yet
  int64_t in_newest;
};

struct BlobRecord {
  uint64_t key;
  int64_t previous;
  int64_t size;
  uint64_t checksum;
};

constexpr int bits(int table) { return 8 + 3 * table; }
constexpr int64_t heads(int table) { return int64_t{1} << bits(table); }
constexpr int64_t table_bytes(int table) { return heads(table) * sizeof(int64_t); }

class BlobTable {
 public:
  explicit BlobTable(int fd) : fd_(fd) {
    if (read_at(fd, bytes_of(header_), 0)) header_ = {};
    end_ = size_of(fd);
    while (count_ < kMaxTables && header_.tables[count_] >= int64_t{sizeof header_} &&
           header_.tables[count_] <= end_ - table_bytes(count_))
      ++count_;
  }

  std::optional<std::string> find(uint64_t key) const {
    for (int table = count_ - 1; table >= 0; --table) {
      int64_t at;
      if (read_at(fd_, bytes_of(at), head(table, key))) return {};
      BlobRecord record;
      // Chains only run backwards, so even a damaged one ends.
      for (int64_t before = INT64_MAX; at > 0 && at < before; before = at, at = record.previous) {
        if (read_at(fd_, bytes_of(record), at)) break;
        if (record.key != key) continue;
        if (record.size < 0 || record.size > end_ - at) return {};
        std::string data(record.size, '\0');
        if (read_at(fd_, data, at + sizeof record) || checksum(data, key) != record.checksum) return {};
        return data;
      }
    }
    return {};
  }

  // These two return 0 or an errno.
  int append(uint64_t key, std::span<const char> data) {
    if (!count_ || (count_ < kMaxTables && header_.in_newest >= kRecordsPerHead * heads(count_ - 1))) {
      header_.tables[count_] = std::max<int64_t>(end_, sizeof header_);
      end_ = header_.tables[count_] + table_bytes(count_);
      if (::ftruncate(fd_, end_)) return errno;
      header_.in_newest = 0;
      ++count_;
    }
    int64_t at = end_;
    BlobRecord record{key, 0, static_cast<int64_t>(data.size()), checksum(data, key)};
    if (read_at(fd_, bytes_of(record.previous), head(count_ - 1, key)) || record.previous >= at) record.previous = 0;
    if (const int error = write_at(fd_, bytes_of(record), at)) return error;
    if (const int error = write_at(fd_, data, at + sizeof record)) return error;
    end_ += sizeof record + data.size();
    ++header_.in_newest;
    return write_at(fd_, bytes_of(at), head(count_ - 1, key));
  }

  int commit() {
    std::fill(header_.tables + count_, header_.tables + kMaxTables, 0);
    return write_at(fd_, bytes_of(header_), 0);
  }

 private:
  int64_t head(int table, uint64_t key) const {
    return header_.tables[table] + (absorb(0, key) * kOdd >> (64 - bits(table))) * sizeof(int64_t);
  }

  int fd_;
  TableHeader header_;
  int64_t end_;
  int count_ = 0;
};

nb::list blobs_get(int fd, Array<uint64_t> keys) {
  std::vector<std::optional<std::string>> found(keys.size());
  {
    ReleasedGil released;
    const BlobTable blob_table(fd);
    for (size_t i = 0; i < found.size(); ++i) found[i] = blob_table.find(keys(i));
  }
  nb::list result;
  for (const auto& data : found) result.append(data ? nb::object(nb::bytes(data->data(), data->size())) : nb::none());
  return result;
}

void blobs_put(int fd, Array<uint64_t> keys, const std::vector<nb::bytes>& blobs) {
  if (keys.size() != blobs.size()) throw nb::value_error("each blob needs a key");
  std::vector<std::span<const char>> spans;
  for (const nb::bytes& blob : blobs) spans.emplace_back(blob.c_str(), blob.size());
  int error = 0;
  {
    ReleasedGil released;
    BlobTable blob_table(fd);
    for (size_t i = 0; i < spans.size() && !error; ++i) error = blob_table.append(keys(i), spans[i]);
    if (!error) error = blob_table.commit();
  }
  if (error) raise_os_error(error);
}

}  // namespace

void bind_blobs(nb::module_& module) {
  module.def("blobs_get", &blobs_get);
  module.def("blobs_put", &blobs_put);
}

}  // namespace feedline
