#include <cmath>
#include <tuple>
#include <utility>

#include "module.h"
#include "placement.h"

using namespace nb::literals;

namespace feedline {
namespace {

template <class T, int64_t... kShape>
using Dense = nb::ndarray<T, nb::shape<kShape...>, nb::c_contig, nb::device::cpu>;

Size size_of(Pair size) { return {size.second, size.first}; }
Pair pair_of(Size size) { return {size.height, size.width}; }

Size image_size(Pair size) {
  require(size.first > 0 && size.second > 0, "bad image size");
  return size_of(size);
}

std::vector<Size> sizes_of(const std::vector<Pair>& pairs) {
  std::vector<Size> sizes(pairs.size());
  std::ranges::transform(pairs, sizes.begin(), image_size);
  return sizes;
}

Fit fit_of(std::array<int64_t, 3> fit) {
  const auto [least, most, unit] = fit;
  require(!unit || (unit > 0 && unit < 1 << 16 && most >= unit * unit && least <= most), "bad fit");
  return {least, most, static_cast<int>(unit)};
}

void make_rule(CropRule* self, Pair size, Crop crop, Range scale, Range ratio, Pair cover, bool flip, int views,
               Pair resize, std::array<int64_t, 3> fit, bool turns, bool pads, int multiple,
               const std::vector<Pair>& buckets) {
  require((size.first > 0 && size.second > 0) || (size == Pair{0, 0} && (crop == Crop::kNone || !buckets.empty())),
          "bad size");
  require(cover.first >= size.first && cover.second >= size.second, "the cover is smaller than the size");
  require(scale.first >= 0 && ratio.first > 0 && ratio.second >= ratio.first && views > 0, "bad crop");
  require(resize.first >= 0 && resize.second >= resize.first && resize.second < 1 << 16 && multiple > 0, "bad resize");
  new (self) CropRule{size_of(size), crop, scale, ratio, size_of(cover), flip, views, resize,
                      fit_of(fit), turns, pads, multiple, sizes_of(buckets)};
}

void make_operation(Operation* self, OperationKind kind, double chance, const std::vector<Range>& ranges, int count,
                    double deviation, bool increasing, Colour fill, const nb::bytes& values) {
  Operation operation{kind, chance, {}, count, deviation, increasing, fill, {}};
  require(ranges.size() <= operation.ranges.size(), "too many ranges");
  for (const auto& [low, high] : ranges) require(std::abs(low) <= 1e6 && std::abs(high) <= 1e6, "bad range");
  std::ranges::copy(ranges, operation.ranges.begin());
  require(kind != OperationKind::kGaussianBlur || (count > 0 && count % 2 && operation.ranges[0].first > 0),
          "bad blur");
  const auto* bytes = static_cast<const uint8_t*>(values.data());
  operation.values.assign(bytes, bytes + values.size());
  new (self) Operation(std::move(operation));
}

void make_recipe(Recipe* self, const CropRule& rule, Interpolation interpolation, int channels, bool planar,
                 size_t element, std::vector<float> gain, std::vector<float> bias, std::vector<uint16_t> halves,
                 bool vector, bool draft, Colour fill, std::vector<Operation> operations, uint64_t salt) {
  require(channels == 1 || channels == 3, "bad channel count");
  const size_t count = channels;
  require(element == 1 || (element == 2 && halves.size() == 256 * count) ||
              (element == 4 && gain.size() == count && bias.size() == count), "bad element type");
  require(!vector || vector_kernels(), "this processor has no vector kernels");
  for (const Operation& operation : operations) {
    const size_t values = operation.values.size();
    require(operation.kind != OperationKind::kErase || values == count * element || values == kNoiseValues * element,
            "bad values to erase with");
  }
  new (self) Recipe{{channels, planar, element, std::move(gain), std::move(bias), std::move(halves)},
                    rule, interpolation, vector ? vector_kernels() : &portable_kernels(), draft, fill,
                    std::move(operations), salt};
}

// Each row is an image's height and width, and becomes those of its result, or zeros if it would have none.
void to_result_sizes(std::array<int64_t, 3> fit, const std::vector<Pair>& buckets, Dense<int64_t, -1, 2> sizes) {
  CropRule rule;
  rule.fit = fit_of(fit);
  rule.buckets = sizes_of(buckets);
  ReleasedGil released;
  for (int64_t *row = sizes.data(), *end = row + sizes.size(); row < end; row += 2) {
    require(std::in_range<int>(row[0]) && std::in_range<int>(row[1]), "bad image size");
    const Pair image{static_cast<int>(row[0]), static_cast<int>(row[1])};
    if (image == Pair{0, 0}) continue;
    try {
      std::tie(row[0], row[1]) = pair_of(choose_view(rule, image_size(image), 0, 0).size());
    } catch (const BadImage&) {
      row[0] = row[1] = 0;
    }
  }
}

void move_boxes(const Placement& placement, Dense<double, -1, 4> boxes) {
  for (double *box = boxes.data(), *end = box + boxes.size(); box < end; box += 4) {
    Point first{box[0], box[1]}, last{box[2], box[3]};
    placement.move(first, last);
    box[0] = first.x, box[1] = first.y, box[2] = last.x, box[3] = last.y;
  }
}

void move_points(const Placement& placement, Dense<double, -1, -1> points) {
  const size_t step = points.shape(1);
  require(step == 2 || step == 3, "a point has 2 or 3 numbers");
  for (double *values = points.data(), *end = values + points.size(); values < end; values += step) {
    Point point{values[0], values[1]};
    const bool seen = placement.move(point);
    values[0] = point.x, values[1] = point.y;
    if (step == 3 && !seen) values[2] = 0;
  }
}

void find_sources(const Placement& placement, Dense<int64_t, -1, -1> out) {
  ReleasedGil released;
  placement.find_sources({out.data(), out.size()});
}

}  // namespace

void bind_recipe(nb::module_& m) {
  m.attr("COMMON_VALUES") = kCommonValues;
  m.attr("RARE_VALUES") = kRareValues;
  nb::enum_<Crop>(m, "Crop")
      .value("none", Crop::kNone)
      .value("center", Crop::kCenter)
      .value("random_resized", Crop::kRandomResized)
      .value("random", Crop::kRandom)
      .value("pad", Crop::kPad);
  nb::enum_<Interpolation>(m, "Interpolation")
      .value("nearest", Interpolation::kNearest)
      .value("bilinear", Interpolation::kBilinear)
      .value("bicubic", Interpolation::kBicubic)
      .value("lanczos", Interpolation::kLanczos)
      .value("area", Interpolation::kArea)
      .value("random", Interpolation::kRandom);
  nb::enum_<OperationKind>(m, "OperationKind")
      .value("color_jitter", OperationKind::kColorJitter)
      .value("grayscale", OperationKind::kGrayscale)
      .value("solarize", OperationKind::kSolarize)
      .value("gaussian_blur", OperationKind::kGaussianBlur)
      .value("affine", OperationKind::kAffine)
      .value("rand_augment", OperationKind::kRandAugment)
      .value("trivial_augment", OperationKind::kTrivialAugment)
      .value("erase", OperationKind::kErase);
  nb::class_<CropRule>(m, "CropRule")
      .def("__init__", make_rule, "size"_a, "crop"_a, "scale"_a, "ratio"_a, "cover"_a, "flip"_a, "views"_a, "resize"_a,
           "fit"_a, "turns"_a, "pads"_a, "multiple"_a, "buckets"_a);
  nb::class_<Operation>(m, "Operation")
      .def("__init__", make_operation, "kind"_a, "chance"_a, "ranges"_a, "count"_a = 0, "deviation"_a = 0.0,
           "increasing"_a = false, "fill"_a = Colour{}, "values"_a = nb::bytes(""));
  nb::class_<Recipe>(m, "Recipe")
      .def("__init__", make_recipe, "rule"_a, "interpolation"_a, "channels"_a, "planar"_a, "element"_a, "gain"_a,
           "bias"_a, "halves"_a, "vector"_a, "draft"_a, "fill"_a, "operations"_a, "salt"_a)
      .def("result_size", [](const Recipe& recipe, Pair image, uint64_t key) {
        return pair_of(recipe.view(image_size(image), key, 0).size());
      });
  m.def("to_result_sizes", to_result_sizes, "fit"_a, "buckets"_a, "sizes"_a.noconvert());
  nb::class_<Placement>(m, "Placement")
      .def("__init__", [](Placement* self, const Recipe& recipe, Pair image,
                          uint64_t key) { new (self) Placement(recipe, image_size(image), key); })
      .def_prop_ro("size", [](const Placement& placement) { return pair_of(placement.view().size()); })
      .def_prop_ro("flipped", [](const Placement& placement) { return placement.view().flip; })
      .def_prop_ro("turns", [](const Placement& placement) { return placement.view().turns; })
      .def_prop_ro("window", &Placement::window)
      .def_prop_ro("has_blanks", &Placement::has_blanks)
      .def("move_boxes", move_boxes, "boxes"_a.noconvert())
      .def("move_points", move_points, "points"_a.noconvert())
      .def("find_sources", find_sources, "out"_a.noconvert());
}

}  // namespace feedline
