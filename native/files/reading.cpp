// Whole files, ranges of files, and mappings.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/tuple.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/uio.h>

#include <algorithm>
#include <cstdio>
#include <memory>
#include <numeric>
#include <optional>
#include <string_view>
#include <tuple>

#include "bindings.h"
#include "checksum.h"
#include "posix.h"

namespace feedline {
namespace {

using Paths = std::vector<nb::bytes>;

std::vector<const char*> c_strings(const Paths& paths) {
  std::vector<const char*> result;
  for (const nb::bytes& path : paths) {
    if (std::char_traits<char>::length(path.c_str()) != path.size()) throw nb::value_error("a path holds a null byte");
    result.push_back(path.c_str());
  }
  return result;
}

// Reads into `expected` if the file has that size, and otherwise into `other`.
int read_whole(const char* path, int64_t limit, std::span<char> expected, std::optional<std::string>& other,
               int64_t* stamp) {
  Descriptor file;
  if (const int error = file.open(path)) return error;
  struct stat status;
  if (::fstat(file.get(), &status)) return errno;
  if (!S_ISREG(status.st_mode)) return S_ISDIR(status.st_mode) ? EISDIR : ESPIPE;
  if (status.st_size > limit) return EFBIG;
  if (static_cast<size_t>(status.st_size) != expected.size()) expected = other.emplace(status.st_size, '\0');
  if (const int error = read_at(file.get(), expected, 0)) return error;
  if (stamp && ::fstat(file.get(), &status) == 0) *stamp = stamp_of(status);
  return 0;
}

using Stamps = nb::ndarray<int64_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

nb::list read_files(const Paths& paths, Array<int64_t> sizes, int64_t limit, std::optional<Stamps> stamps) {
  if (sizes.size() != paths.size() || (stamps && stamps->size() != paths.size()))
    throw nb::value_error("the arrays differ in length");
  const auto names = c_strings(paths);
  std::vector<Blank> blanks;
  for (size_t i = 0; i < names.size(); ++i) blanks.emplace_back(sizes(i) < 0 || sizes(i) > limit ? 0 : sizes(i));
  std::vector<std::optional<std::string>> others(names.size());
  std::vector<int> errors(names.size());
  {
    ReleasedGil released;
    for (size_t i = 0; i < names.size(); ++i)
      errors[i] = read_whole(names[i], limit, blanks[i].span(), others[i], stamps ? stamps->data() + i : nullptr);
  }
  nb::list result;
  for (size_t i = 0; i < names.size(); ++i) {
    if (errors[i]) result.append(errors[i]);
    else if (others[i]) result.append(nb::bytes(others[i]->data(), others[i]->size()));
    else result.append(blanks[i].object());
    others[i].reset();
  }
  return result;
}

// Comes after the reads: a writer sets the times before it changes a byte, so this sees any write that they saw.
int check_version(int fd, int64_t size, const int64_t* stamp) {
  struct stat status;
  if (::fstat(fd, &status)) return errno;
  if (status.st_size != size) return kWrongSize;
  return stamp && stamp_of(status) != *stamp ? kWrongStamp : 0;
}

nb::tuple read_spans(const Paths& paths, Array<int64_t> sizes, Array<int64_t> which, Array<int64_t> starts,
                     Array<int64_t> stops, std::optional<Array<int64_t>> stamps) {
  const size_t count = which.size();
  if (sizes.size() != paths.size() || starts.size() != count || stops.size() != count ||
      (stamps && stamps->size() != paths.size()))
    throw nb::value_error("the arrays differ in length");
  const auto names = c_strings(paths);
  std::vector<Blank> blanks;
  blanks.reserve(count);
  for (size_t i = 0; i < count; ++i) {
    if (static_cast<size_t>(which(i)) >= names.size() || starts(i) < 0 || stops(i) < starts(i))
      throw nb::value_error("a span is out of range");
    blanks.emplace_back(stops(i) - starts(i));
  }
  int64_t current = -1;
  int error = 0;
  {
    ReleasedGil released;
    // In stored order, each file is opened once and a disk's head moves one way.
    std::vector<size_t> order(count);
    std::iota(order.begin(), order.end(), 0);
    std::sort(order.begin(), order.end(),
              [&](size_t a, size_t b) { return std::pair(which(a), starts(a)) < std::pair(which(b), starts(b)); });
    Descriptor file;
    for (size_t at = 0; at < count && !error; ++at) {
      const size_t i = order[at];
      if (which(i) != current) {
        current = which(i);
        error = file.open(names[current]);
      }
      if (!error) error = read_at(file.get(), blanks[i].span(), starts(i));
      if (!error && (at + 1 == count || which(order[at + 1]) != current))
        error = check_version(file.get(), sizes(current), stamps ? stamps->data() + current : nullptr);
    }
  }
  nb::list result;
  if (!error)
    for (const Blank& blank : blanks) result.append(blank.object());
  return nb::make_tuple(result, current, error);
}

// Whether each path that exists has this size and stamp.
bool have_versions(const std::vector<std::tuple<nb::bytes, int64_t, int64_t>>& files) {
  std::vector<std::tuple<const char*, int64_t, int64_t>> plain;
  for (const auto& [path, size, stamp] : files) plain.emplace_back(path.c_str(), size, stamp);
  ReleasedGil released;
  return std::ranges::all_of(plain, [](const auto& file) {
    const auto& [path, size, stamp] = file;
    struct stat status;
    return ::stat(path, &status) || (status.st_size == size && stamp_of(status) == stamp);
  });
}

bool read_one_sealed(const char* path, std::span<char> out) {
  Descriptor file;
  uint64_t seal;
  if (file.open(path) || read_at(file.get(), bytes_of(seal), out.size()) || read_at(file.get(), out, 0)) return false;
  ::futimens(file.get(), nullptr);  // marks it as used
  return seal == checksum(out, 0);
}

nb::list read_sealed(const Paths& paths, const std::vector<int64_t>& sizes) {
  if (sizes.size() != paths.size()) throw nb::value_error("each path needs a size");
  const auto names = c_strings(paths);
  const std::vector<Blank> blanks(sizes.begin(), sizes.end());
  std::vector<bool> sound(names.size());
  {
    ReleasedGil released;
    for (size_t i = 0; i < names.size(); ++i) sound[i] = read_one_sealed(names[i], blanks[i].span());
  }
  nb::list result;
  for (size_t i = 0; i < names.size(); ++i) result.append(sound[i] ? blanks[i].object() : nb::none());
  return result;
}

bool publish_sealed(int fd, const nb::bytes& data, const nb::bytes& path, const nb::bytes& target) {
  const auto names = c_strings({path, target});
  const std::span<const char> contents(data.c_str(), data.size());
  ReleasedGil released;
  uint64_t seal = checksum(contents, 0);
  // In one call, so that the system allots the file's pages together.
  const iovec parts[] = {{const_cast<char*>(contents.data()), contents.size()}, {&seal, sizeof seal}};
  if (::writev(fd, parts, 2) != static_cast<ssize_t>(contents.size() + sizeof seal)) return false;
  if (::rename(names[0], names[1]) == 0) return true;
  const std::string_view entry = names[1];
  ::mkdir(std::string(entry.substr(0, entry.rfind('/'))).c_str(), 0777);
  return ::rename(names[0], names[1]) == 0;
}

uint64_t checksum_of(const nb::bytes& data, uint64_t seed) { return checksum({data.c_str(), data.size()}, seed); }

// Chains the checksums of `step` bytes from each start, up to `size`.
uint64_t checksum_file(int fd, const std::vector<int64_t>& starts, int64_t step, int64_t size, uint64_t sum) {
  if (step <= 0 || std::any_of(starts.begin(), starts.end(), [&](int64_t at) { return at < 0 || at > size; }))
    throw nb::value_error("a span is out of range");
  std::vector<char> buffer(step);
  int error = 0;
  {
    ReleasedGil released;
    for (const int64_t start : starts) {
      const auto part = std::span(buffer).first(std::min(step, size - start));
      if ((error = read_at(fd, part, start))) break;
      sum = checksum(part, sum);
    }
  }
  if (error) raise_os_error(error == kWrongSize ? EIO : error);
  return sum;
}

class Mapping {
 public:
  Mapping(int fd, size_t size) : data_(::mmap(nullptr, size, PROT_READ, MAP_SHARED, fd, 0)), size_(size) {
    if (data_ == MAP_FAILED) raise_os_error(errno);
  }
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping() { ::munmap(data_, size_); }

  const uint8_t* data() const { return static_cast<const uint8_t*>(data_); }

 private:
  void* data_;
  size_t size_;
};

// Python's mmap keeps a descriptor for each mapping before 3.13, which thousands of shards would exhaust.
nb::ndarray<nb::numpy, const uint8_t, nb::ndim<1>> map_file(int fd, size_t size) {
  auto mapping = std::make_unique<Mapping>(fd, size);
  nb::capsule owner(mapping.get(), [](void* pointer) noexcept { delete static_cast<Mapping*>(pointer); });
  return {mapping.release()->data(), {size}, owner};
}

}  // namespace

void bind_reading(nb::module_& module) {
  module.attr("WRONG_SIZE") = kWrongSize;
  module.attr("WRONG_STAMP") = kWrongStamp;
  module.def("read_files", &read_files, nb::arg(), nb::arg(), nb::arg(), nb::arg("stamps").noconvert() = nb::none());
  module.def("read_spans", &read_spans, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
             nb::arg("stamps") = nb::none());
  module.def("have_versions", &have_versions);
  module.def("read_sealed", &read_sealed);
  module.def("publish_sealed", &publish_sealed);
  module.def("checksum", &checksum_of);
  module.def("checksum_file", &checksum_file);
  module.def("map_file", &map_file);
}

}  // namespace feedline
