// Walks the headers of a tar archive (v7, ustar, GNU and pax), in a file or in a window of its bytes.
#include <algorithm>
#include <array>
#include <charconv>
#include <cstring>
#include <optional>
#include <string_view>

#include "bindings.h"
#include "posix.h"

namespace feedline {
namespace {

constexpr int64_t kBlock = 512;
constexpr int64_t kMaxExtension = 1 << 20;  // of all the extended headers before one member
constexpr int64_t kMaxPadding = 1 << 20;
constexpr size_t kMaxName = 4096;
constexpr size_t kMaxMembers = 1 << 16;  // in one call, so that Ctrl-C is seen

// Why the walk stopped.
struct Stop {
  const char* reason;
};

struct Input {
  int fd;  // negative: only `window`, which starts at `base`, can be read
  std::string_view window;
  int64_t base;
  int64_t size;

  void read(int64_t at, std::span<char> out) const {
    if (static_cast<int64_t>(out.size()) > size - at) throw Stop{"truncated"};
    if (fd >= 0) {
      if (read_at(fd, out, at)) throw Stop{"unreadable"};
    } else {
      if (at < base || static_cast<size_t>(at - base) + out.size() > window.size()) throw Stop{"more"};
      window.copy(out.data(), out.size(), at - base);
    }
  }
};

std::string_view until_null(std::string_view text) { return text.substr(0, text.find('\0')); }

int64_t parsed(std::string_view digits, int base) {
  int64_t value = 0;
  const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), value, base);
  if (error != std::errc() || end != digits.data() + digits.size() || value < 0) throw Stop{"damaged"};
  return value;
}

// Octal text, or for large values big-endian binary behind a marker.
int64_t number(std::string_view field) {
  if (field[0] == '\x80') {
    int64_t value = 0;
    for (const char byte : field.substr(1)) {
      if (value >> 54) throw Stop{"damaged"};
      value = value << 8 | static_cast<uint8_t>(byte);
    }
    return value;
  }
  field = until_null(field);
  field.remove_prefix(std::min(field.find_first_not_of(' '), field.size()));
  return field.empty() ? 0 : parsed(field.substr(0, field.find(' ')), 8);
}

bool sums_up(std::string_view header) {
  int64_t as_unsigned = 0, as_signed = 0;  // old archivers summed signed bytes
  for (size_t i = 0; i < header.size(); ++i) {
    const char byte = i >= 148 && i < 156 ? ' ' : header[i];
    as_unsigned += static_cast<uint8_t>(byte);
    as_signed += static_cast<int8_t>(byte);
  }
  const int64_t stated = number(header.substr(148, 8));
  return stated == as_unsigned || stated == as_signed;
}

struct Member {
  std::optional<std::string> name, link;
  std::optional<int64_t> size;
  int64_t start = 0;
  char type = 0;
};

// Records are "<length> <key>=<value>\n".
void apply_pax(std::string_view text, Member& member) {
  while (!text.empty() && text[0] != '\0') {
    const size_t space = text.find(' '), equals = text.find('=');
    const size_t length = parsed(text.substr(0, space), 10);
    if (length > text.size() || space >= equals || equals >= length - 1 || length == 0) throw Stop{"damaged"};
    const auto key = text.substr(space + 1, equals - space - 1), value = text.substr(equals + 1, length - equals - 2);
    if (key == "path") member.name = until_null(value);
    if (key == "linkpath") member.link = until_null(value);
    if (key == "size") member.size = parsed(value, 10);
    if (key.starts_with("GNU.sparse.")) throw Stop{"sparse"};
    text.remove_prefix(length);
  }
}

int64_t padded(int64_t size) { return (size + kBlock - 1) / kBlock * kBlock; }

// Reads the next member with the extended headers before it, and moves `at` past its data.
// Blocks of zeros end an archive, but another may follow: `cat a.tar b.tar` loses nothing.
Member next_member(const Input& input, int64_t& at) {
  Member member;
  for (int64_t zeros = 0, extensions = 0;;) {
    if (zeros && input.size - at < kBlock) throw Stop{"end"};
    std::array<char, kBlock> block;
    input.read(at, block);
    at += kBlock;
    const std::string_view header(block.data(), block.size());
    if (header.find_first_not_of('\0') == header.npos) {
      if (extensions || (zeros += kBlock) > kMaxPadding) throw Stop{"damaged"};
      continue;
    }
    if (!sums_up(header)) throw Stop{"damaged"};
    zeros = 0;
    member.type = header[156] ? header[156] : '0';
    if (member.type == 'S') throw Stop{"sparse"};
    const int64_t stated = number(header.substr(124, 12));
    if (std::strchr("LKxXg", member.type)) {
      if (stated > kMaxExtension || (extensions += kBlock + stated) > kMaxExtension) throw Stop{"oversized"};
      std::string text(stated, '\0');
      input.read(at, text);
      at += padded(stated);
      if (member.type == 'L') member.name = until_null(text);
      if (member.type == 'K') member.link = until_null(text);
      if (member.type == 'x' || member.type == 'X') apply_pax(text, member);
      if (member.type == 'g') extensions = 0;  // belongs to no member
      continue;
    }
    if (!member.name) {
      const bool ustar = until_null(header.substr(257, 6)) == "ustar";  // GNU keeps other things in this field
      const auto prefix = ustar ? until_null(header.substr(345, 155)) : "";
      member.name = std::string(prefix).append(prefix.empty() ? "" : "/").append(until_null(header.substr(0, 100)));
    }
    if (!member.link) member.link = until_null(header.substr(157, 100));
    if (member.name->size() > kMaxName || member.link->size() > kMaxName) throw Stop{"oversized"};
    // Links, devices and folders have no data, whatever size they state.
    member.size = member.type >= '1' && member.type <= '6' ? 0 : member.size.value_or(stated);
    if (*member.size > input.size - at) throw Stop{"truncated"};
    member.start = at;
    at += padded(*member.size);
    return member;
  }
}

nb::tuple scan_tar(int fd, const nb::bytes& window, int64_t at, int64_t size) {
  if (at < 0 || size < 0 || size > INT64_MAX / 2) throw nb::value_error("the offset or size is out of range");
  const Input input{fd, {window.c_str(), window.size()}, at, size};
  std::string names;
  std::vector<int64_t> numbers;
  const char* reason = "more";
  {
    ReleasedGil released;
    try {
      for (size_t count = 0; count < kMaxMembers; ++count) {
        int64_t after = at;
        const Member member = next_member(input, after);
        at = after;
        names.append(*member.name).append(1, '\0').append(*member.link).append(1, '\0');
        numbers.insert(numbers.end(), {member.type, member.start, *member.size});
      }
    } catch (const Stop& stop) {
      reason = stop.reason;
    }
  }
  return nb::make_tuple(nb::bytes(names.data(), names.size()),
                        nb::bytes(numbers.data(), numbers.size() * sizeof(int64_t)), at, reason);
}

}  // namespace

void bind_tar(nb::module_& module) { module.def("scan_tar", &scan_tar); }

}  // namespace feedline
