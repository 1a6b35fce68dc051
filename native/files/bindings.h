// What the parts of the module share.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cstdint>
#include <span>

#include "../gil.h"

namespace feedline {

namespace nb = nanobind;

template <typename T>
using Array = nb::ndarray<const T, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

// A bytes object whose contents are still to be written, which can be done without the GIL.
class Blank {
 public:
  explicit Blank(int64_t size) : bytes_(nb::steal(PyBytes_FromStringAndSize(nullptr, size))) {
    if (!bytes_.is_valid()) throw nb::python_error();
    span_ = {PyBytes_AsString(bytes_.ptr()), static_cast<size_t>(size)};
  }

  std::span<char> span() const { return span_; }
  const nb::object& object() const { return bytes_; }

 private:
  nb::object bytes_;
  std::span<char> span_;
};

[[noreturn]] inline void raise_os_error(int code, const char* path = nullptr) {
  errno = code;
  PyErr_SetFromErrnoWithFilename(PyExc_OSError, path);
  throw nb::python_error();
}

void bind_reading(nb::module_& module);
void bind_listing(nb::module_& module);
void bind_blobs(nb::module_& module);
void bind_tar(nb::module_& module);
void bind_thrift(nb::module_& module);

}  // namespace feedline
