feedline_module(files module.cpp reading.cpp listing.cpp packed.cpp tar.cpp)
