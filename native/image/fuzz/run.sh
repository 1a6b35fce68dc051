#!/bin/sh
# Fuzzes the JPEG walker, decoder and entry loader, the PNG decoder and augmentation, with libFuzzer under ASan and
# UBSan.
# Usage: run.sh [SECONDS [TARGET...]]. It needs clang, the headers of libjpeg-turbo and libdeflate, and a $PYTHON that
# has feedline.
# Inputs worth keeping, and any that crash, are left in $FUZZ_DIR.
set -eu
cd "$(dirname "$0")/../../.."
seconds=${1:-600}
[ $# -gt 0 ] && shift
[ $# -gt 0 ] || set -- walker decoder entry png augment
out=${FUZZ_DIR:-build/fuzz}
cxx=${CLANG:-clang++}
command -v "$cxx" >/dev/null || { echo "Fuzzing needs clang: apt install clang libclang-rt-dev" >&2; exit 1; }
flags="-std=c++20 -O2 -g -ffp-contract=off -DFEEDLINE_LIBJPEG -DFEEDLINE_LIBDEFLATE"
flags="$flags -D_GLIBCXX_ASSERTIONS -D_GLIBCXX_SANITIZE_VECTOR"
flags="$flags -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all"

mkdir -p "$out/objects"
for source in native/image/*.cpp; do
  object="$out/objects/$(basename "$source" .cpp).o"
  case $source in native/image/module*) continue ;; esac
  if [ ! -f "$object" ] || [ -n "$(find "$source" native/image/*.h -newer "$object")" ]; then
    # Tracing comparisons helps the fuzzer through a header, and only slows the loops over bits and pixels.
    case $source in *header* | *notes*) trace= ;; *) trace=-fno-sanitize-coverage=trace-cmp ;; esac
    $cxx $flags $trace -c "$source" -o "$object"
  fi
done
[ -d "$out/corpus" ] || PYTHONPATH=. "${PYTHON:-python}" native/image/fuzz/seeds.py "$out/corpus"

png_inputs() { PYTHONPATH=. "${PYTHON:-python}" native/image/fuzz/png_inputs.py "$@"; }
export FUZZ_ACCEPTED="$out/png-accepted"
mkdir -p "$FUZZ_ACCEPTED"

for target; do
  mkdir -p "$out/corpus/$target"
  [ "$target" != png ] || png_inputs seed "$out/corpus/png"
  $cxx $flags "native/image/fuzz/$target.cpp" "$out"/objects/*.o -ljpeg -ldeflate -o "$out/$target"
  "$out/$target" -max_total_time="$seconds" -max_len=16384 -timeout=20 -print_final_stats=1 \
    -artifact_prefix="$out/$target-" "$out/corpus/$target"
  [ "$target" != png ] || png_inputs compare "$out/corpus/png" "$FUZZ_ACCEPTED"
done
