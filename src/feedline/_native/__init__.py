"""C++ kernels, one extension for each folder of `native/`."""
