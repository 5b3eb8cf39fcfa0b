"""Keeps systemd's watchdog from restarting a daemon that only waits for a slow disk or store."""

import threading
import time

from ppmq.daemon import systemd
from ppmq.daemon.engine_loop import EngineLoop
from ppmq.protocol.limits import SECOND_NS

_LONGEST_WAIT_NS = 300 * SECOND_NS


class WatchdogThread(threading.Thread):
    """Sends the signs of life while a turn is blocked. A turn that spins sends none, and is restarted.

    The event loop's thread must make this.
    """

    def __init__(self, engine_loop: EngineLoop, interval_s: float) -> None:
        super().__init__(name="ppmq-watchdog", daemon=True)
        self._engine_loop, self._interval_s = engine_loop, min(interval_s / 2, 1)
        self._cpu_clock = time.pthread_getcpuclockid(threading.get_ident())
        self._stopping = threading.Event()

    def run(self) -> None:
        cpu_s = time.clock_gettime(self._cpu_clock)
        while not self._stopping.wait(self._interval_s):
            earlier_s, cpu_s = cpu_s, time.clock_gettime(self._cpu_clock)
            since_ns = self._engine_loop.busy_since_ns
            is_blocked = since_ns and cpu_s - earlier_s < self._interval_s / 20
            if is_blocked and self._engine_loop.clock.real_ns() - since_ns < _LONGEST_WAIT_NS:
                systemd.notify("WATCHDOG=1")

    def close(self) -> None:
        self._stopping.set()
        self.join()
