option(FEEDLINE_LIBJPEG "Decode JPEG with libjpeg-turbo where its headers are found; OFF leaves it to Pillow" ON)

feedline_module(image
  module.cpp geometry.cpp kernels.cpp kernels_avx2.cpp resizer.cpp row_pipeline.cpp
  jpeg_header.cpp huffman.cpp scan.cpp speculative_scanner.cpp seek_index.cpp splicer.cpp libjpeg.cpp decoder.cpp)
# A fused multiply-add rounds differently, and every machine of a cluster must give the same bytes.
target_compile_options(image PRIVATE -ffp-contract=off)

if(FEEDLINE_LIBJPEG)
  find_package(JPEG QUIET)
endif()
if(FEEDLINE_LIBJPEG AND JPEG_FOUND)
  include(CheckCXXSymbolExists)
  set(CMAKE_REQUIRED_LIBRARIES JPEG::JPEG)
  check_cxx_symbol_exists(jpeg_crop_scanline "cstdio;jpeglib.h" FEEDLINE_JPEG_IS_TURBO)
endif()
if(FEEDLINE_LIBJPEG AND FEEDLINE_JPEG_IS_TURBO)
  target_compile_definitions(image PRIVATE FEEDLINE_LIBJPEG)
  target_link_libraries(image PRIVATE JPEG::JPEG)
else()
  message(STATUS "Building without libjpeg-turbo: JPEG will decode through Pillow, more slowly")
endif()
