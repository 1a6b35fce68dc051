feedline_module(files module.cpp reading.cpp listing.cpp blobs.cpp tar.cpp thrift.cpp)
