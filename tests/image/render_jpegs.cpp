// Decodes as each line of the input says and writes the results, with the native code alone, so that a build for
// another processor can run without Python.
#include <fstream>
#include <iostream>
#include <iterator>

#include "decoder.h"

using namespace feedline;

const std::vector<Operation> kAugment{
    {OperationKind::kColorJitter, 1, {{{0.5, 1.5}, {0.5, 1.5}, {0.5, 1.5}, {-0.25, 0.25}}}},
    {OperationKind::kGaussianBlur, 1, {{{0.5, 2}}}, 9},
    {OperationKind::kTrivialAugment},
    {OperationKind::kRandAugment, 1, {{{9, 9}}}, 4, 0.5, true}};

int main() {
  std::string path;
  uint64_t key;
  int interpolation;
  bool augments, vector;
  Size size;
  Recipe recipe;
  std::cerr << vector_kernels()->name;
  while (std::cin >> path >> key >> size.height >> size.width >> interpolation >> recipe.channels >> recipe.planar >>
         recipe.element >> recipe.draft >> augments >> vector) {
    recipe.rule = {size, Crop::kRandomResized, {0.08, 1.0}, {3.0 / 4, 4.0 / 3}, size, true, 1};
    recipe.rule.turns = augments;
    recipe.operations = augments ? kAugment : std::vector<Operation>{};
    recipe.interpolation = static_cast<Interpolation>(interpolation);
    recipe.gain.assign(3, static_cast<float>(1 / (255 * 0.25)));
    recipe.bias.assign(3, -2);
    recipe.kernels = vector ? vector_kernels() : &portable_kernels();
    std::ifstream stream(path, std::ios::binary);
    const std::vector<uint8_t> file(std::istreambuf_iterator<char>(stream), {});
    std::vector<uint8_t> out(recipe.bytes(size));
    DecodeJob job{file, key, {out}, {}, false, {}};
    if (!std::make_unique<Decoder>(Recipes{&recipe})->decode(job, {true, 1 << 30})) return 1;
    std::cout.write(reinterpret_cast<const char*>(out.data()), std::ssize(out));
  }
}
