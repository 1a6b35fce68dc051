// What the bindings share.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <stdexcept>

#include "../gil.h"

namespace nb = nanobind;

namespace feedline {

using Pair = std::pair<int, int>;  // height, width

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

// Recipes, their parts, and what they do to annotations.
void bind_recipe(nb::module_& m);

}  // namespace feedline
