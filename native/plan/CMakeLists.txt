feedline_module(plan plan.cpp)
