// File operations that take a whole batch, so that the GIL is released once and not at every system call.
#include "bindings.h"

NB_MODULE(files, module) {
  feedline::bind_reading(module);
  feedline::bind_listing(module);
  feedline::bind_blobs(module);
  feedline::bind_tar(module);
  feedline::bind_thrift(module);
}
