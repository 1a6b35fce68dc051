// The entries of a folder, with their sizes and times.
#include <dirent.h>
#include <sys/stat.h>

#include <algorithm>
#include <cstring>
#include <memory>

#include "bindings.h"
#include "posix.h"

namespace feedline {
namespace {

constexpr int64_t kFolder = -1;

struct Entry {
  size_t name;  // an offset into the folder's names
  int64_t size;
  int64_t modified_ns;
  int64_t changed_ns;
  int64_t inode;
};

struct CloseFolder {
  void operator()(DIR* folder) const { ::closedir(folder); }
};

int scan(const char* path, std::string& names, std::vector<Entry>& entries) {
  const std::unique_ptr<DIR, CloseFolder> folder(::opendir(path));
  if (!folder) return errno;
  while (true) {
    errno = 0;
    const dirent* found = ::readdir(folder.get());
    if (!found) return errno;
    if (found->d_name[0] == '.') continue;
    Entry entry{names.size(), 0, 0, 0, 0};
    struct stat status;
    // A broken link stays in the list, so that reading it reports the loss.
    if (::fstatat(::dirfd(folder.get()), found->d_name, &status, 0) == 0) {
      if (!S_ISDIR(status.st_mode) && !S_ISREG(status.st_mode)) continue;
      entry.size = S_ISDIR(status.st_mode) ? kFolder : status.st_size;
      entry.modified_ns = nanoseconds(status.st_mtim);
      entry.changed_ns = nanoseconds(status.st_ctim);
      entry.inode = static_cast<int64_t>(status.st_ino);
    }
    names.append(found->d_name).push_back('\0');
    entries.push_back(entry);
  }
}

nb::tuple list_folder(const nb::bytes& path) {
  const char* name = path.c_str();
  std::string sorted;
  std::vector<int64_t> numbers, inodes;
  int error;
  {
    ReleasedGil released;
    std::string names;
    std::vector<Entry> entries;
    error = scan(name, names, entries);
    std::sort(entries.begin(), entries.end(),
              [&](const Entry& a, const Entry& b) { return std::strcmp(&names[a.name], &names[b.name]) < 0; });
    sorted.reserve(names.size());
    numbers.reserve(3 * entries.size());
    for (const Entry& entry : entries) {
      sorted.append(&names[entry.name]).push_back('\0');
      numbers.insert(numbers.end(), {entry.size, entry.modified_ns, entry.changed_ns});
      inodes.push_back(entry.inode);
    }
  }
  if (error) raise_os_error(error, name);
  return nb::make_tuple(nb::bytes(sorted.data(), sorted.size()),
                        nb::bytes(numbers.data(), numbers.size() * sizeof(int64_t)),
                        nb::bytes(inodes.data(), inodes.size() * sizeof(int64_t)));
}

}  // namespace

void bind_listing(nb::module_& module) { module.def("list_folder", &list_folder); }

}  // namespace feedline
