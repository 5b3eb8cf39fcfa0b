"""Bounds the memory of the page bitmaps that all logs and lanes keep together."""

from typing import Any

_OWN_PAGES = 8  # Any log or lane may keep this many.
_SHARED_PAGES = 4096  # Those that are read all over, as under dedupe, share this many more.


class PageCaches:
    def __init__(self) -> None:
        self._large: dict[int, dict[int, Any]] = {}
        self._count = 0

    def grew(self, cache: dict[int, Any]) -> None:
        """The cache has one page more."""
        if len(cache) > _OWN_PAGES:
            self._large[id(cache)] = cache
            self._count += 1

    def trim(self) -> None:
        """Empty the large caches if they are past their bound. No page in them may have unsaved changes."""
        if self._count > _SHARED_PAGES:
            for cache in self._large.values():
                cache.clear()
            self._large.clear()
            self._count = 0
