"""Keeps a thread that copies batches out of the trainer's way."""

import ctypes
import sys

_CAPTURE_MODE_RELAXED = 2


def use_one_torch_thread() -> None:
    """Stops this thread's copies from starting a team of threads, which would compete with the workers."""
    if (torch := sys.modules.get("torch")) is None:
        return
    torch.get_num_threads()  # torch sets each thread's count on its first use, which would undo the call below
    # `torch.set_num_threads` would also set the count of every thread that has yet to use torch, the trainer's too.
    if limit := getattr(ctypes.CDLL(torch._C.__file__), "omp_set_num_threads", None):
        limit(1)


def allow_graph_capture() -> None:
    """Lets this thread allocate while another captures a CUDA graph, which by default would abort the capture.

    The thread must already have used CUDA, and must keep off the stream that is captured.
    """
    if sys.modules["torch"].version.cuda:
        ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode(ctypes.byref(ctypes.c_int(_CAPTURE_MODE_RELAXED)))
