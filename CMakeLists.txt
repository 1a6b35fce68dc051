cmake_minimum_required(VERSION 3.18)
project(feedline LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

# Builds the given sources as the extension `feedline._native.<name>`.
function(feedline_module name)
  nanobind_add_module(${name} NB_STATIC NOMINSIZE NB_DOMAIN feedline ${ARGN})
  target_compile_options(${name} PRIVATE -Wall -Wextra)
  install(TARGETS ${name} LIBRARY DESTINATION feedline/_native)
endfunction()

file(GLOB modules CONFIGURE_DEPENDS native/*/CMakeLists.txt)
foreach(module ${modules})
  get_filename_component(folder ${module} DIRECTORY)
  add_subdirectory(${folder})
endforeach()
