"""Keeps connections from using up the file descriptors that the store and the sender threads need.

The kernel always hands out the lowest free number. So if connections take none above a ceiling, the rest
stay free, and nothing has to be counted.
"""

import os
import resource
import sys
from contextlib import suppress

from ppmq.config.settings import Settings

# On a 32-bit machine LevelDB maps no table, and so holds a descriptor for each that it keeps open.
_STORE_DESCRIPTORS = 128 if sys.maxsize > 1 << 32 else 192
_LOCAL_DESCRIPTORS = 16  # Only clients of the Unix socket get these, so the network cannot lock them out.


def reserved_for(settings: Settings) -> int:
    return _STORE_DESCRIPTORS + 2 * sum(bool(subscriber.socket) for subscriber in settings.subscribers)


def ceiling(reserved: int) -> int:
    """Return the lowest number that no connection may have."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return max(limit - reserved, limit // 2)


def has_spare(reserved: int, local: bool = False) -> bool:
    """Return whether one more connection may be opened."""
    with suppress(OSError):
        os.close(lowest := os.eventfd(0))
        return lowest < ceiling(reserved) - (0 if local else _LOCAL_DESCRIPTORS)
    return False
