feedline_module(pack pack.cpp)
