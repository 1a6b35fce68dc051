// feedline._native.image: checks what Python passes, then works with the GIL released.
#include <deque>
#include <memory>

#include "decoder.h"
#include "module.h"
#include "png_decoder.h"

using namespace nb::literals;
using namespace feedline;

namespace {

// Holds the contiguous memory of Python objects. It is filled and destroyed with the GIL held.
class BufferViews {
 public:
  BufferViews() = default;
  BufferViews(const BufferViews&) = delete;
  ~BufferViews() {
    for (Py_buffer& view : views_) PyBuffer_Release(&view);
  }

  std::span<uint8_t> hold(nb::handle object, int flags = PyBUF_SIMPLE) {
    Py_buffer& view = views_.emplace_back();
    if (PyObject_GetBuffer(object.ptr(), &view, flags) != 0) throw nb::python_error();
    return {static_cast<uint8_t*>(view.buf), static_cast<size_t>(view.len)};
  }

  Outputs hold_outputs(nb::handle objects) {
    Outputs outputs;
    for (nb::handle object : objects) outputs.push_back(hold(object, PyBUF_WRITABLE));
    return outputs;
  }

 private:
  std::deque<Py_buffer> views_;
};

using Picture = nb::ndarray<const uint8_t, nb::ndim<3>, nb::device::cpu>;

// `out` is indexed by view, picture, and then as the recipe's layout says.
void render(const Recipe& recipe, const std::vector<Picture>& pictures, int orientation, uint64_t key,
            nb::ndarray<nb::ndim<5>, nb::device::cpu> out) {
  require(!pictures.empty() && pictures.size() == out.shape(1), "there must be one output for each picture");
  require(out.shape(0) == static_cast<size_t>(recipe.rule.views), "there must be one output for each view");
  require(orientation >= 1 && orientation <= 8, "bad orientation");
  const size_t height = pictures[0].shape(0), width = pictures[0].shape(1), step = pictures[0].shape(2);
  require(height > 0 && width > 0 && height < 1 << 29 && width < 1 << 29, "bad picture size");
  require(step == 1 || step == 3 || step == 4, "a picture must have 1, 3 or 4 channels");
  const auto dense = [](const auto& array, size_t axis, size_t length, size_t stride) {
    return array.shape(axis) == length && (length == 1 || array.stride(axis) == static_cast<int64_t>(stride));
  };
  for (const Picture& picture : pictures) {
    require(picture.shape(0) == height && dense(picture, 1, width, step) && dense(picture, 2, step, 1),
            "the pictures must have one shape and contiguous rows");
  }
  const Size stored{static_cast<int>(width), static_cast<int>(height)};

  ReleasedGil released;
  RowPipeline pipeline({&recipe});
  pipeline.start(stored, step == 1 ? Pixel::kGrey : step == 3 ? Pixel::kRgb : Pixel::kRgbx, orientation, key);
  for (int view = 0; view < pipeline.views(); ++view) {
    const size_t w = pipeline.size(view).width, h = pipeline.size(view).height, c = recipe.channels;
    require(out.itemsize() == recipe.element &&
                (recipe.planar ? out.shape(2) == c && dense(out, 3, h, w) && dense(out, 4, w, 1)
                               : dense(out, 2, h, w * c) && dense(out, 3, w, c) && dense(out, 4, c, 1)),
            "the output has the wrong shape, strides or type");
  }
  const auto element = static_cast<int64_t>(recipe.element);
  for (int64_t i = 0; i < std::ssize(pictures); ++i) {
    for (int view = 0; view < pipeline.views(); ++view) {
      uint8_t* data = static_cast<uint8_t*>(out.data()) + (view * out.stride(0) + i * out.stride(1)) * element;
      pipeline.set_target(view, {data, out.stride(2) * element});
    }
    pipeline.aim();
    pipeline.push_picture(pictures[i].data(), pictures[i].stride(0));
  }
}

std::optional<Pair> jpeg_size(nb::handle file, bool orient, int64_t max_pixels) {
  BufferViews buffers;
  const auto header = accept(buffers.hold(file), {orient, max_pixels});
  if (!header) return std::nullopt;
  const Size size = upright(header->size, header->orientation);
  return Pair{size.height, size.width};
}

std::optional<bool> jpeg_is_whole(nb::handle file) {
  BufferViews buffers;
  const Bytes bytes = buffers.hold(file);
  ReleasedGil released;
  SeekIndex index;
  return is_whole(bytes, *std::make_unique<Scan>(), index);
}

// Too quick to be worth releasing the GIL for.
std::vector<uint64_t> entry_keys(nb::list files) {
  BufferViews buffers;
  std::vector<uint64_t> keys;
  for (nb::handle file : files) keys.push_back(entry_key(buffers.hold(file)));
  return keys;
}

std::vector<DecodeJob> make_jobs(BufferViews& buffers, nb::list files, nb::list entries, bool wants_entries) {
  require(files.size() == entries.size(), "each file needs an entry or None");
  std::vector<DecodeJob> jobs(files.size());
  for (size_t i = 0; i < jobs.size(); ++i) {
    jobs[i].file = buffers.hold(files[i]);
    if (nb::object entry = entries[i]; !entry.is_none()) jobs[i].entry = buffers.hold(entry);
    jobs[i].wants_entry = wants_entries;
  }
  return jobs;
}

nb::dict new_entries(const std::vector<DecodeJob>& jobs) {
  nb::dict entries;
  for (size_t i = 0; i < jobs.size(); ++i) {
    const std::vector<uint8_t>& entry = jobs[i].new_entry;
    if (!entry.empty()) entries[nb::int_(i)] = nb::bytes(entry.data(), entry.size());
  }
  return entries;
}

nb::tuple decode(const Recipes& recipes, nb::list files, std::vector<uint64_t> keys, nb::list outs, nb::list entries,
                 bool wants_entries, bool orient, int64_t max_pixels, size_t few_bytes) {
  require(files.size() == keys.size() && files.size() == outs.size(), "each file needs a key and an output");
  BufferViews buffers;
  std::vector<DecodeJob> jobs = make_jobs(buffers, files, entries, wants_entries);
  for (size_t i = 0; i < jobs.size(); ++i) {
    jobs[i].key = keys[i];
    jobs[i].outs = buffers.hold_outputs(outs[i]);
  }
  std::vector<size_t> left;
  std::optional<std::pair<size_t, std::string>> failure;
  {
    ReleasedGil released;
    const auto decoder = std::make_unique<Decoder>(recipes, few_bytes);
    for (size_t i = 0; i < jobs.size() && !failure; ++i) {
      try {
        if (!decoder->decode(jobs[i], {orient, max_pixels})) left.push_back(i);
      } catch (const BadImage& error) {
        failure.emplace(i, error.what());
      }
    }
  }
  return nb::make_tuple(failure, left, new_entries(jobs));
}

nb::tuple build_entries(nb::list files, nb::list entries) {
  BufferViews buffers;
  std::vector<DecodeJob> jobs = make_jobs(buffers, files, entries, true);
  size_t present = 0;
  {
    ReleasedGil released;
    const auto scan = std::make_unique<Scan>();
    SeekIndex index;
    for (DecodeJob& job : jobs) present += index_only(job, *scan, index);
  }
  return nb::make_tuple(present, new_entries(jobs));
}

std::vector<std::optional<Pair>> png_sizes(const Recipe& recipe, nb::list files, bool orient, int64_t max_pixels) {
  BufferViews buffers;
  std::vector<Bytes> held;
  for (nb::handle file : files) held.push_back(buffers.hold(file));
  ReleasedGil released;
  PngDecoder decoder({&recipe}, orient, max_pixels);
  std::vector<std::optional<Pair>> sizes(held.size());
  for (size_t i = 0; i < held.size(); ++i) {
    if (const auto size = decoder.measure(held[i])) sizes[i] = {size->height, size->width};
  }
  return sizes;
}

nb::list decode_pngs(const Recipes& recipes, nb::list files, std::vector<uint64_t> keys, nb::list outs, bool orient,
                     int64_t max_pixels) {
  require(files.size() == keys.size() && files.size() == outs.size(), "each file needs a key and an output");
  BufferViews buffers;
  std::vector<std::pair<Bytes, Outputs>> held;
  for (size_t i = 0; i < keys.size(); ++i) {
    held.emplace_back(buffers.hold(files[i]), buffers.hold_outputs(outs[i]));
  }
  std::vector<std::optional<PngCautions>> cautions(keys.size());
  {
    ReleasedGil released;
    PngDecoder decoder(recipes, orient, max_pixels);
    for (size_t i = 0; i < keys.size(); ++i) {
      try {
        cautions[i] = decoder.decode(held[i].first, keys[i], held[i].second);
      } catch (const BadImage&) {
        // It is raised again on Pillow's path, which names the file.
      }
    }
  }
  nb::list results;
  for (size_t i = 0; i < keys.size(); ++i) {
    if (!cautions[i]) {
      results.append(nb::none());
      continue;
    }
    const auto& [profile, gamma, code_points] = cautions[i]->colours;
    const Py_ssize_t start = profile.empty() ? 0 : profile.data() - held[i].first.data();
    results.append(nb::make_tuple(nb::slice(start, start + std::ssize(profile)), gamma / 100000.0, code_points,
                                  cautions[i]->transparent, cautions[i]->dark));
  }
  return results;
}

std::optional<nb::ndarray<nb::numpy, uint8_t>> png_ids(const Recipe& recipe, nb::handle file, bool orient,
                                                       int64_t max_pixels) {
  BufferViews buffers;
  const Bytes bytes = buffers.hold(file);
  auto ids = std::make_unique<std::vector<uint8_t>>();
  std::optional<Size> size;
  {
    ReleasedGil released;
    size = PngDecoder({&recipe}, orient, max_pixels).read_ids(bytes, *ids);
  }
  if (!size) return std::nullopt;
  const nb::capsule owner(ids.get(), [](void* held) noexcept { delete static_cast<std::vector<uint8_t>*>(held); });
  const size_t height = size->height, width = size->width;
  return nb::ndarray<nb::numpy, uint8_t>(ids.release()->data(), {height, width}, owner);
}

}  // namespace

NB_MODULE(image, m) {
  nb::set_leak_warnings(false);  // a recipe that a daemon thread holds at exit is no leak
  m.attr("LIBJPEG_VERSION") = libjpeg_version();
  m.attr("VECTOR_KERNELS") = vector_kernels() ? vector_kernels()->name : "";
  nb::exception<BadImage>(m, "BadImage");
  bind_recipe(m);
  m.def("render", render, "recipe"_a, "pictures"_a, "orientation"_a, "key"_a, "out"_a.noconvert());
  m.def("jpeg_size", jpeg_size, "file"_a, "orient"_a, "max_pixels"_a);
  m.def("jpeg_is_whole", jpeg_is_whole, "file"_a);
  m.def("entry_keys", entry_keys, "files"_a);
  m.def("decode", decode, "recipes"_a, "files"_a, "keys"_a, "outs"_a, "entries"_a, "wants_entries"_a, "orient"_a,
        "max_pixels"_a, "few_bytes"_a);
  m.def("build_entries", build_entries, "files"_a, "entries"_a);
  m.attr("LIBDEFLATE_VERSION") = libdeflate_version();
  m.attr("MOST_PNG_NOTE_BYTES") = kMostPngNoteBytes;
  m.def("png_sizes", png_sizes, "recipe"_a, "files"_a, "orient"_a, "max_pixels"_a);
  m.def("decode_pngs", decode_pngs, "recipes"_a, "files"_a, "keys"_a, "outs"_a, "orient"_a, "max_pixels"_a);
  m.def("png_ids", png_ids, "recipe"_a, "file"_a, "orient"_a, "max_pixels"_a);
}
