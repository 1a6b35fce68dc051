#pragma once

#include <Python.h>
#include <unistd.h>

namespace feedline {

// Releases the GIL for its lifetime. It replaces nanobind's gil_scoped_release, which can abort a program at exit.
class ReleasedGil {
 public:
  ReleasedGil() = default;
  ReleasedGil(const ReleasedGil&) = delete;
  ReleasedGil& operator=(const ReleasedGil&) = delete;

  // Before 3.14, an interpreter that is shutting down ends a daemon thread here by unwinding its stack, which no
  // destructor may let through. The thread waits for the process to end instead, as later Pythons make it.
  ~ReleasedGil() {
    try {
      PyEval_RestoreThread(state_);
    } catch (...) {
      for (;;) pause();
    }
  }

 private:
  PyThreadState* state_ = PyEval_SaveThread();
};

}  // namespace feedline
