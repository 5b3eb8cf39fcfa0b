"""Keeps the process small, also under a limit on its data segment or address space."""

import ctypes
import gc
import mmap
import os
import resource
from pathlib import Path
from typing import Literal

from ppmq.protocol.errors import Code, Refused
from ppmq.protocol.limits import KIB, MIB

_STACK_BYTES = 512 * KIB
# Storing a frame takes about this many times its size. More is assumed after memory has run out.
_COPIES, _TIGHT_COPIES = 5, 7
_ATTRIBUTES_BYTES = 128  # No pthread_attr_t is larger.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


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
    if not hasattr(libc, "mallopt"):
        return
    libc.mallopt(_M_ARENA_MAX, 1)  # With one heap, what a thread has freed serves the others too.
    # Left alone, glibc moves large messages to the heap, where their room is seldom given back. That is two
    # to four times as fast, and so is changed only under a limit.
    if limit_bytes():
        libc.mallopt(_M_MMAP_THRESHOLD, 2 * MIB)
        libc.mallopt(_M_TRIM_THRESHOLD, 4 * MIB)


def private_bytes(pid: int | Literal["self"] = "self") -> int:
    """Return a process's resident memory, less the kernel's cache of the files that it maps."""
    _, resident, shared, *_ = map(int, Path(f"/proc/{pid}/statm").read_text().split())
    return (resident - shared) * resource.getpagesize()


def limit_bytes() -> int | None:
    limits = {resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_DATA, resource.RLIMIT_AS)}
    return min(limits - {resource.RLIM_INFINITY}, default=None)


def refusal_of(frame_bytes: int, is_tight: bool) -> Refused | None:
    """Return why a frame of this size cannot be stored under the process's limits, or None if it can.

    Trying would not do, since LevelDB ends the process when it runs out of memory.
    """
    try:
        size_bytes = (_TIGHT_COPIES if is_tight else _COPIES) * frame_bytes
        mmap.mmap(-1, size_bytes, mmap.MAP_PRIVATE).close()  # No memory is touched.
    except OSError:
        return no_memory_for(frame_bytes)
    return None


def no_memory_for(frame_bytes: int) -> Refused:
    if (limit := limit_bytes()) and 2 * _TIGHT_COPIES * frame_bytes > limit:
        return Refused(Code.TOO_LARGE, "the daemon's limit on memory is too low for a message of this size")
    return Refused(Code.UNAVAILABLE, "the daemon has too little memory for a message of this size just now")


def collect_everything() -> None:
    """Free what is left of an engine, even of the first one, which the collector was told to pass over."""
    gc.unfreeze()
    gc.collect()
    gc.collect()  # What a suspended generator holds may outlive the pass that closes that generator.
    gc.freeze()
