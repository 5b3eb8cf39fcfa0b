"""Keeps the process small, also under a limit on its data segment or address space."""

import ctypes
import gc
import mmap
import os

from ppmq.protocol.limits import KIB, MIB

_STACK_BYTES = 512 * KIB
_ATTRIBUTES_BYTES = 128  # No pthread_attr_t is larger.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def set_up() -> None:
    """Tune the C library. Call this before any thread starts."""
    libc = ctypes.CDLL(None)
    # A thread's whole stack counts against RLIMIT_DATA, and is 8 MiB by default. This covers LevelDB's too.
    attributes = ctypes.create_string_buffer(_ATTRIBUTES_BYTES)
    libc.pthread_attr_init(attributes)
    libc.pthread_attr_setstacksize(attributes, ctypes.c_size_t(_STACK_BYTES))
    libc.pthread_setattr_default_np(attributes)
    libc.pthread_attr_destroy(attributes)
    os.environ.setdefault("UV_THREADPOOL_SIZE", "1")  # libuv looks up names on threads with 8 MiB each.
    # Left alone, glibc would move large messages to the heap, where their room is seldom given back.
    if hasattr(libc, "mallopt"):
        libc.mallopt(_M_MMAP_THRESHOLD, 2 * MIB)
        libc.mallopt(_M_TRIM_THRESHOLD, 4 * MIB)


def can_allocate(size_bytes: int) -> bool:
    """Return whether the process's limits leave room for this much more. No memory is touched."""
    try:
        mmap.mmap(-1, size_bytes, mmap.MAP_PRIVATE).close()
    except OSError:
        return False
    return True


def collect_everything() -> None:
    """Free what is left of an engine, even of the first one, which the collector was told to pass over."""
    gc.unfreeze()
    gc.collect()
    gc.freeze()
