// Any bytes as a PNG. A crop must have the pixels and the cautions that the whole image has. If $FUZZ_ACCEPTED names a
// folder, a sample of the accepted inputs is left there, for png_inputs.py to compare with Pillow.
#include <libdeflate.h>

#include <fstream>
#include <memory_resource>
#include <random>
#include <string>

#include "../png_decoder.h"
#include "harness.h"

using namespace feedline;

extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t max_size);

namespace {

// libFuzzer brings its own std::vector<uint8_t>::resize, which ASan would take for an overflow of ours.
using Buffer = std::pmr::vector<uint8_t>;
using Random = std::minstd_rand;

constexpr int64_t kMostPixels = 1 << 15;
constexpr size_t kMostBytes = 1 << 16;

struct Part {
  std::string kind;
  Buffer body;
};

// The file's chunks, with all of its data in one.
std::vector<Part> split(Bytes file) {
  std::vector<Part> parts;
  Bytes rest = file.subspan(std::min(file.size(), kPngSignature.size()));
  while (const auto chunk = PngChunk::take(rest)) {
    const bool continues = chunk->kind == "IDAT" && !parts.empty() && parts.back().kind == "IDAT";
    if (!continues) parts.push_back({std::string(chunk->kind), {}});
    parts.back().body.insert(parts.back().body.end(), chunk->body.begin(), chunk->body.end());
  }
  return parts;
}

Buffer join(const std::vector<Part>& parts, size_t longest_data) {
  Buffer file(kPngSignature.begin(), kPngSignature.end());
  const auto append = [&](uint32_t number) {
    for (int shift = 24; shift >= 0; shift -= 8) file.push_back(number >> shift & 255);
  };
  for (const Part& part : parts) {
    Bytes rest = part.body;
    do {
      const size_t length = part.kind == "IDAT" ? std::min(rest.size(), longest_data) : rest.size();
      append(length);
      file.insert(file.end(), part.kind.begin(), part.kind.end());
      file.insert(file.end(), rest.begin(), rest.begin() + length);
      append(png_checksum(Bytes(file).last(length + 4)));
      rest = rest.subspan(length);
    } while (!rest.empty());
  }
  return file;
}

void mutate(Buffer& bytes) {
  const size_t size = bytes.size();
  bytes.resize(size + 32);
  bytes.resize(LLVMFuzzerMutate(bytes.data(), size, bytes.size()));
}

Buffer inflated(Bytes stream) {
  Buffer bytes(kMostBytes);
  bytes.resize(Inflater().inflate(stream, bytes).value_or(0));
  return bytes;
}

Buffer deflated(Bytes bytes) {
  static libdeflate_compressor* const compressor = libdeflate_alloc_compressor(1);
  Buffer stream(libdeflate_zlib_compress_bound(compressor, bytes.size()));
  stream.resize(libdeflate_zlib_compress(compressor, bytes.data(), bytes.size(), stream.data(), stream.size()));
  return stream;
}

// Changes the rows, and perhaps the image's shape or kind, and then makes the one fit the other.
void mutate_rows(Buffer& frame, Buffer& stream, Random& random) {
  constexpr int kSamples[] = {1, 1, 3, 1, 2, 1, 4};
  switch (random() % 8) {
    case 0: frame[3] = random() % 256; break;
    case 1: frame[7] = random() % 50; break;
    case 2: frame[8] = 1 << random() % 5; break;
    case 3: frame[9] = random() % 7; break;
  }
  Buffer rows = inflated(stream);
  mutate(rows);
  const uint64_t width = PngChunk::number(&frame[0]), height = PngChunk::number(&frame[4]);
  const uint64_t stride = 1 + (width * kSamples[frame[9] % 7] * frame[8] + 7) / 8;
  if (stride <= kMostBytes && stride * height <= kMostBytes && random() % 16) {
    rows.resize(stride * height);
    for (size_t at = 0; at < rows.size(); at += stride) rows[at] %= 5;
  }
  stream = deflated(rows);
}

void keep_some(Bytes file) {
  static const char* const folder = std::getenv("FUZZ_ACCEPTED");
  static Random random;
  static size_t seen = 0;
  // Reservoir sampling: every input has the same chance, however long the run.
  constexpr size_t kKept = 20000;
  const size_t slot = seen < kKept ? seen : random() % (seen + 1);
  ++seen;
  if (!folder || slot >= kKept) return;
  std::ofstream(std::string(folder) + "/" + std::to_string(slot), std::ios::binary) << PngChunk::text(file);
}

Recipe recipe_for(CropRule rule, int channels, const Kernels* kernels) {
  Recipe recipe;
  recipe.rule = rule;
  recipe.channels = channels;
  recipe.planar = false;
  recipe.kernels = kernels ? kernels : &portable_kernels();
  return recipe;
}

}  // namespace

// Most random changes would only break a checksum, so these are made inside a chunk or a stream, which is then sealed.
extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t max_size, unsigned seed) {
  Random random(seed);
  std::vector<Part> parts = split({data, size});
  if (parts.empty() || random() % 16 == 0) return LLVMFuzzerMutate(data, size, max_size);
  constexpr const char* kKinds[] = {"IHDR", "PLTE", "tRNS", "IDAT", "IEND", "gAMA", "sRGB", "iCCP",
                                    "cICP", "eXIf", "tEXt", "zTXt", "iTXt", "cHRM", "pHYs", "acTL"};
  const auto any = [&] { return parts.begin() + random() % parts.size(); };
  const auto pixels = std::ranges::find(parts, "IDAT", &Part::kind);
  const unsigned choice = random() % 16;
  if (choice < 6 && pixels != parts.end() && parts[0].body.size() == 13) {
    mutate_rows(parts[0].body, pixels->body, random);
  } else if (choice == 6) {
    parts.erase(any());
  } else if (choice == 7) {
    std::iter_swap(any(), any());
  } else if (choice < 10) {
    Part part = choice == 8 ? *any() : Part{kKinds[random() % std::size(kKinds)], Buffer(random() % 10)};
    parts.insert(any(), std::move(part));
  } else {
    mutate(any()->body);
  }
  const Buffer file = join(parts, random() % 2 ? kMostBytes : 16 + random() % 500);
  if (file.size() > max_size) return LLVMFuzzerMutate(data, size, max_size);
  std::ranges::copy(file, data);
  return file.size();
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const Bytes file(data, size);
  const uint64_t key = scramble(size);
  const int channels = key % 4 ? 3 : 1;
  const Recipe plain = recipe_for({{0, 0}, Crop::kNone, {1, 1}, {1, 1}, {0, 0}, false, 1}, channels, vector_kernels());
  PngDecoder decoder({&plain}, true, kMostPixels);
  const auto upright_size = decoder.measure(file);
  if (!upright_size) return 0;
  Buffer whole(plain.bytes(*upright_size));
  const auto cautions = decoder.decode(file, key, {whole});

  const CropRule rule{{5, 4}, Crop::kRandomResized, {0.01, 0.7}, {0.5, 2}, {5, 4}, true, 1};
  const Recipe cropping = recipe_for(rule, channels, vector_kernels());
  Buffer crop(cropping.bytes(rule.size)), expected(crop.size());
  std::vector<uint8_t> ids;
  expect(!decoder.read_ids(file, ids) || cautions, "a mask is refused if its image is");
  const auto crop_cautions = PngDecoder({&cropping}, true, kMostPixels).decode(file, key, {crop});
  expect(cautions.has_value() == crop_cautions.has_value(), "damage is found whatever the crop");
  if (!cautions) return 0;
  expect(cautions->transparent == crop_cautions->transparent && cautions->dark == crop_cautions->dark,
         "the cautions do not depend on the crop");
  RowPipeline pipeline({&cropping});
  pipeline.start(*upright_size, channels == 1 ? Pixel::kGrey : Pixel::kRgb, 1, key);
  pipeline.set_targets({expected});
  pipeline.aim();
  pipeline.push_picture(whole.data(), upright_size->width * channels);
  expect(crop == expected, "a crop has the pixels of the whole image");
  keep_some(file);
  return 0;
}
