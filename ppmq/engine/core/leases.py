"""Times the leases of claims on the monotonic clock too, which leaves out the daemon's own stalls.

A stored lease follows the wall clock, and so may run out while its holder's renewal cannot be heard.
"""

from collections import OrderedDict

from ppmq.engine.core.context import Context

_REMEMBERED = 10_000  # Older leases than these have only their stored time.


class Leases:
    def __init__(self, context: Context) -> None:
        self._now_ns = context.monotonic.now_ns
        # By the hash of a claim's key, this has the hash of its holder and the end of the lease.
        self._granted: OrderedDict[int, tuple[int, int]] = OrderedDict()

    def grant(self, key: bytes, holder: str, lease_ns: int) -> None:
        self._granted[hash(key)] = (hash(holder), self._now_ns() + lease_ns)
        self._granted.move_to_end(hash(key))
        if len(self._granted) > _REMEMBERED:
            self._granted.popitem(last=False)

    def others_left_ns(self, key: bytes, holder: str) -> int:
        """Return for how long another holder still has the claim, or 0."""
        other, until_ns = self._granted.get(hash(key), (hash(holder), 0))
        return 0 if other == hash(holder) else max(0, until_ns - self._now_ns())

    def end(self, key: bytes) -> None:
        self._granted.pop(hash(key), None)
