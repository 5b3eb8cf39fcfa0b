"""Sets the C library up for a daemon that must stay small, also under a limit on its data segment."""

import ctypes
import os

from ppmq.protocol.limits import KIB, MIB

_STACK_BYTES = 512 * KIB
_ATTRIBUTES_BYTES = 128  # No pthread_attr_t is larger.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def set_up() -> None:
    """Call this before any thread starts."""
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
