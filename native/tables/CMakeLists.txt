feedline_module(tables tables.cpp)
