"""When a worker's freed memory goes back to the system. Of the C libraries, only glibc can be told."""

import ctypes
import gc
import platform

import torch

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_MAX = -1, -2, -4
_A_THREADS_HEAP = 64 * 2**20


def keep_freed_memory() -> None:
    """For the process's life. Otherwise each pass maps its activations afresh, a fifth of its CPU time."""
    if libc := _glibc():
        for option, value in {_M_TRIM_THRESHOLD: -1, _M_TOP_PAD: _A_THREADS_HEAP, _M_MMAP_MAX: 0}.items():
            libc.mallopt(option, value)


def release_memory() -> None:
    """After a job: workers outlive it, and the next stage may run in another process."""
    gc.collect()  # an engine is full of cycles
    torch.cuda.empty_cache()
    if libc := _glibc():
        libc.malloc_trim(0)


def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
