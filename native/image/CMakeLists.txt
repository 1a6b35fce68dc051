option(FEEDLINE_LIBJPEG "Decode progressive JPEG with libjpeg-turbo where it is found; OFF leaves that to Pillow" ON)

feedline_module(image
  module.cpp module_recipe.cpp geometry.cpp kernels.cpp kernels_avx2.cpp kernels_neon.cpp resizer.cpp row_writer.cpp
  operations.cpp augment_kernels.cpp augment_kernels_avx2.cpp level_tables.cpp augmenter.cpp placement.cpp
  view_renderer.cpp row_pipeline.cpp
  jpeg_header.cpp huffman.cpp scan.cpp speculative_scanner.cpp seek_index.cpp symbol_table.cpp lanes.cpp
  jpeg_kernels.cpp jpeg_kernels_avx2.cpp jpeg_kernels_neon.cpp reduced_dct.cpp planes.cpp baseline.cpp libjpeg.cpp
  decoder.cpp)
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
  message(STATUS "Building without libjpeg-turbo: progressive JPEG will decode through Pillow, more slowly")
endif()

option(FEEDLINE_LIBDEFLATE "Decode PNG with libdeflate where its header is found; OFF leaves it to Pillow" ON)
target_sources(image PRIVATE
  png_inflater.cpp png_notes.cpp png_header.cpp png_unfilter.cpp png_pixels.cpp png_decoder.cpp)
if(FEEDLINE_LIBDEFLATE)
  # Releases before 1.15 install no CMake package.
  find_path(LIBDEFLATE_INCLUDE_DIR libdeflate.h)
  find_library(LIBDEFLATE_LIBRARY deflate)
endif()
if(FEEDLINE_LIBDEFLATE AND LIBDEFLATE_INCLUDE_DIR AND LIBDEFLATE_LIBRARY)
  target_compile_definitions(image PRIVATE FEEDLINE_LIBDEFLATE)
  target_include_directories(image SYSTEM PRIVATE ${LIBDEFLATE_INCLUDE_DIR})
  target_link_libraries(image PRIVATE ${LIBDEFLATE_LIBRARY})
else()
  message(STATUS "Building without libdeflate: PNG will decode through Pillow, more slowly")
endif()
